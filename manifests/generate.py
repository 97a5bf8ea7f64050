"""Generates the repository files that are derived from the `webhook` package. Run it with `make manifests`."""

import json
import re
from pathlib import Path

import yaml

from webhook.api.meta import Manifest
from webhook.documents.serializer import dump_yaml
from webhook.install import cert_manager
from webhook.install.monitoring import ALERT_RULES_FILE
from webhook.install.names import APP_NAME
from webhook.install.objects import build_install_manifests
from webhook.install.parameters import FEATURE_HARD_SPREAD, TLS_MODES, UPKEEP_FEATURES, InstallParameters
from webhook.install.pod_policy import build_pod_policy_spec
from webhook.install.rbac import SERVER_PERMISSIONS, Permission
from webhook.policy.config import Config

_GENERATED_FILE_HEADER = "# Written by `make manifests` from webhook/install. Do not edit.\n"
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", dict: "object", list: "array"}
_SETTINGS_BY_FEATURE = {
    FEATURE_HARD_SPREAD: "DoNotSchedule",
    **{feature: feature.replace(".", ".action: ") for feature in UPKEEP_FEATURES},
}
_PERMISSIONS_PAGE_PATH = "docs/security.md"
_PERMISSIONS_TABLE_HEADER = "| resource | limited to | verbs | in order to | only with |\n|---|---|---|---|---|\n"


def render_generated_files(project_root: Path) -> dict[str, str]:
    """Return the expected content of each generated file, keyed by its path relative to `project_root`."""
    kustomization = {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "resources": ["podwright.yaml"],
    }
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}
    permissions_table = _PERMISSIONS_TABLE_HEADER + "".join(map(_format_permission_row, SERVER_PERMISSIONS))
    alerts = _GENERATED_FILE_HEADER + ALERT_RULES_FILE.read_text()
    permissions_page = (project_root / _PERMISSIONS_PAGE_PATH).read_text()
    return {
        "manifests/podwright.yaml": _GENERATED_FILE_HEADER + dump_yaml(build_install_manifests(InstallParameters())),
        "manifests/kustomization.yaml": _GENERATED_FILE_HEADER + dump_yaml([kustomization]),
        "manifests/config.schema.json": json.dumps(schema, indent=2) + "\n",
        "manifests/monitoring/alerts.yaml": alerts,
        # A Helm chart can read only files inside its own directory.
        "manifests/chart/files/alerts.yaml": alerts,
        "manifests/chart/files/pod-policy.yaml": _GENERATED_FILE_HEADER
        + dump_yaml([build_pod_policy_spec("INSTALL_NAMESPACE", "ACCOUNT_NAME")]),
        "manifests/chart/values.schema.json": json.dumps(_build_values_schema(project_root), indent=2) + "\n",
        "certs/cert-manager.yaml": _GENERATED_FILE_HEADER
        + dump_yaml(cert_manager.build_cert_manager_objects(InstallParameters())),
        _PERMISSIONS_PAGE_PATH: re.sub(
            re.escape(_PERMISSIONS_TABLE_HEADER) + r"(\|.*\n)*", lambda _: permissions_table, permissions_page
        ),
    }


def _build_values_schema(project_root: Path) -> Manifest:
    """Return the chart's values schema, in which each value has the type of its default.

    The schema also validates `config`, because no webhook is running during the first install.
    """
    defaults = yaml.safe_load((project_root / "manifests/chart/values.yaml").read_text())
    properties: Manifest = {key: {"type": _JSON_TYPES[type(value)]} for key, value in defaults.items()}
    properties["image"]["pattern"] = r"^[^@\s]+(@[a-z0-9]+:[0-9a-f]{64,})?$"
    properties["tls"]["enum"] = TLS_MODES
    properties["replicas"]["minimum"] = 0
    for key in ("podLabels", "serviceAccountAnnotations"):
        properties[key]["additionalProperties"] = {"type": "string"}
    # The chart creates the class `podwright` only if the value is empty.
    properties["priorityClassName"]["not"] = {"const": APP_NAME}
    properties["affinity"]["propertyNames"] = {"enum": ["nodeAffinity", "podAffinity", "podAntiAffinity"]}
    properties["topologySpreadConstraints"]["items"] = {
        "type": "object",
        "required": ["topologyKey", "maxSkew", "whenUnsatisfiable"],
    }
    # The server does not run as root, so it cannot bind a privileged port.
    port = {"type": "integer", "minimum": 1024, "maximum": 65535}
    properties["ports"] |= {"properties": dict.fromkeys(defaults["ports"], port), "additionalProperties": False}
    config = Config.model_json_schema()
    definitions = config.pop("$defs")
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        # Helm adds `global` to the values of a subchart.
        "properties": properties | {"config": config, "global": {}},
        "additionalProperties": False,
        "$defs": definitions,
    }


def _format_permission_row(permission: Permission) -> str:
    scopes = [
        *([f"`{permission.resource_name}`"] if permission.resource_name else []),
        *(["the install namespace"] if permission.namespaced else []),
    ]
    feature = (
        f"--tls {permission.feature}"
        if permission.feature in TLS_MODES
        else _SETTINGS_BY_FEATURE.get(permission.feature, permission.feature)
    )
    cells = (
        permission.policy_rule["resources"][0],
        " in ".join(scopes),
        ", ".join(permission.verbs.split()),
        permission.reason,
        feature and f"`{feature}`",
    )
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    for path, text in render_generated_files(Path()).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
