"""Loads the snapshot and the config from a live cluster."""

from collections.abc import Sequence

from webhook.api.selectors import is_namespace_name
from webhook.cluster.client import ApiClient, ForbiddenError
from webhook.documents.config import ConfigError, parse_config_map
from webhook.errors import PodwrightError
from webhook.install.names import MUTATING_CONFIGURATION_NAME
from webhook.policy.config import CONFIG_MAP_NAME, Config
from webhook.reports.files.inputs import ManifestInputs
from webhook.reports.live.reader import FORBIDDEN, TENANT_PERMISSIONS_HINT, ClusterReader, fetch_snapshot
from webhook.reports.model import ReportFinding
from webhook.reports.state import ClusterState, ConfigStatus, get_document_namespace

CONFIG_INVALID = "config/invalid"


async def load_cluster_state(
    reader: ClusterReader,
    install_namespace: str,
    config: Config | None = None,
    *,
    kinds: Sequence[str] = ("PriorityClass", "LimitRange", "ResourceQuota", "Node"),
    required_kind: str | None = None,
    require_namespaces: bool = True,
    require_config: bool = False,
) -> ClusterState:
    """Read Namespaces and `kinds`, and the ConfigMap in `install_namespace` unless `config` overrides it.

    Raise `PodwrightError` if `required_kind` cannot be listed, if `require_namespaces` is set and a namespace of
    `reader` does not exist, or if `require_config` is set and the server's config cannot be determined. Without
    `require_config`, an invalid or forbidden ConfigMap gives the default config and a warning.
    """
    state = ClusterState(await fetch_snapshot(reader, kinds, require_namespaces=require_namespaces), install_namespace)
    if required_kind:
        reader.require_any_readable(required_kind)
    if config:
        state.set_config(config)
    else:
        await _load_live_config(state, reader.client, is_required=require_config)
    return state


async def load_check_state(
    client: ApiClient, inputs: ManifestInputs, default_namespace: str, install_namespace: str, config: Config | None
) -> ClusterState:
    """Return the live state of the namespaces that `inputs` uses, with `inputs` applied on top.

    `config` overrides a config in `inputs`, which overrides the ConfigMap.
    """
    documents = [
        *inputs.workloads,
        *(document for document, state_object in inputs.state_objects if state_object.metadata.namespace),
    ]
    namespaces = {get_document_namespace(document, default_namespace) for document in documents}
    reader = ClusterReader(client, sorted(filter(is_namespace_name, namespaces)))
    input_config = next((input_config for _, input_config in inputs.configs), None)
    state = await load_cluster_state(
        reader, install_namespace, config or input_config, require_namespaces=False, require_config=True
    )
    state.add_inputs(inputs, with_config=not config)
    reader.require_complete_state(state.build_resolver())
    state.findings += reader.skipped_objects.values()
    return state


async def load_limits_state(reader: ClusterReader, install_namespace: str, config: Config | None) -> ClusterState:
    """Return the live LimitRanges and ResourceQuotas, with a warning for each namespace that cannot be read."""
    state = await load_cluster_state(
        reader,
        install_namespace,
        config,
        kinds=("LimitRange", "ResourceQuota"),
        required_kind="LimitRange",
        require_config=True,
    )
    reader.require_complete_state(state.build_resolver())
    state.findings += reader.build_findings()
    state.notes.clear()  # `limits` is also used without Podwright, so it does not report a missing ConfigMap.
    return state


async def _load_live_config(state: ClusterState, client: ApiClient, *, is_required: bool) -> None:
    """Set the config of `state` from the ConfigMap, or record why it is unavailable."""
    source = f"ConfigMap {state.install_namespace}/{CONFIG_MAP_NAME}"
    try:
        if config_map := await client.get("ConfigMap", CONFIG_MAP_NAME, state.install_namespace):
            state.set_config(parse_config_map(config_map, source))
        elif is_required and await client.get("MutatingWebhookConfiguration", MUTATING_CONFIGURATION_NAME):
            raise PodwrightError(f"Podwright is registered, but there is no {source}; pass --install-namespace")
        else:
            state.notes.append(f"There is no {source}, so the default config is assumed.")
        return
    except ConfigError as error:
        state.config_status, finding_id = ConfigStatus.INVALID, CONFIG_INVALID
        cause = f"{error.formatted_problems[0]}; a running server retains its last valid config, which cannot be read"
    except ForbiddenError:
        state.config_status, finding_id = ConfigStatus.FORBIDDEN, FORBIDDEN
        cause = f"you may not read the config in {source}"
    if is_required:
        raise PodwrightError(f"{cause}; {TENANT_PERMISSIONS_HINT}" if finding_id == FORBIDDEN else cause)
    state.findings.append(ReportFinding(finding_id, "warning", f"{cause}, so this report assumes the defaults"))
