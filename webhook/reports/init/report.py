"""Generates an initial config as commented YAML. With `mode: enforce`, it admits every running workload."""

from webhook.api.priority import PriorityClasses
from webhook.documents.config import parse_config
from webhook.formatting import format_count
from webhook.policy.config import CONFIG_MAP_NAME
from webhook.policy.resolver import PolicyResolver
from webhook.reports.init import namespaces
from webhook.reports.init.priority import render_priority_section
from webhook.reports.init.spread import render_spread_section, render_upkeep_section
from webhook.reports.init.yaml_writer import format_as_comments, format_commented_line, render_comment
from webhook.reports.live.reader import ClusterReader
from webhook.reports.live.state import load_cluster_state
from webhook.reports.live.workloads import collect_workloads
from webhook.reports.model import ProgressCallback, ignore_progress
from webhook.reports.state import ConfigStatus
from webhook.reports.topology.report import build_topology_report

_EXEMPT_COMMENT = "Exempt from all rules, as kube-system and the install namespace always are."
_INFRASTRUCTURE_COMMENT = (
    "These may use the system classes and dedicated nodes. Remove any that you do not trust with that."
)
_PRIORITY_COMMENT = (
    "Optional: uncomment the block below to restrict PriorityClasses. It allows every class in use, "
    "but denies the next chart that brings its own."
)


async def generate_initial_config(
    reader: ClusterReader, install_namespace: str, progress: ProgressCallback = ignore_progress
) -> str:
    """Return the config's text. `reader` must cover all namespaces; a denied list raises `PodwrightError`."""
    state = await load_cluster_state(reader, install_namespace, kinds=["PriorityClass", "Node"])
    snapshot = state.snapshot
    collector = await collect_workloads(reader, progress)
    reader.require_cluster_wide_access("init")

    platform_namespaces = namespaces.find_platform_namespaces(snapshot.namespaces)
    exempt_namespaces = {"kube-system", install_namespace, *platform_namespaces}
    workloads = [workload for workload in collector.workloads if workload.namespace not in exempt_namespaces]
    cluster_size = (
        f"{format_count(len(snapshot.nodes), 'node')} and {format_count(len(collector.workloads), 'workload')}"
    )
    heading = f"From podwright init, which saw {cluster_size} at {reader.client.host}."
    if state.config_status is not ConfigStatus.MISSING:
        heading += f" Nothing is copied from the ConfigMap {install_namespace}/{CONFIG_MAP_NAME}."
    sections = [
        [
            *render_comment(heading),
            *(line for finding in reader.skipped_objects.values() for line in render_comment(finding.message)),
            "apiVersion: podwright.dev/v1",
            "kind: Config",
            format_commented_line(
                "mode: observe", "mutates and denies nothing; read podwright audit -A, then set enforce"
            ),
        ],
        namespaces.render_namespace_list("exemptNamespaces", _EXEMPT_COMMENT, platform_namespaces),
        namespaces.render_namespace_list(
            "infrastructureNamespaces", _INFRASTRUCTURE_COMMENT, namespaces.find_infrastructure_namespaces(workloads)
        ),
        render_spread_section(snapshot, workloads),
    ]
    # Skew is measured with the proposed `spread.levels`.
    resolver = PolicyResolver(parse_config(_join_sections(sections), "the proposed config"), install_namespace)
    topology = await build_topology_report(
        collector, snapshot, resolver, include_outages=False, include_predictions=False
    )
    topology.results = [result for result in topology.results if result.namespace not in exempt_namespaces]
    priority_section = render_priority_section(workloads, snapshot.priority_classes or PriorityClasses())
    sections += [
        render_upkeep_section(topology),
        render_comment(_PRIORITY_COMMENT),
        format_as_comments(priority_section),
    ]
    return _join_sections(sections)


def _join_sections(sections: list[list[str]]) -> str:
    return "\n\n".join("\n".join(section) for section in sections) + "\n"
