"""The `podwright limits` command."""

import sys
from typing import TYPE_CHECKING, Any

import click

from webhook.cli import options
from webhook.documents.config import load_config
from webhook.output import terminal
from webhook.output.text.limits import render_limits_report
from webhook.output.text.results import print_input_errors
from webhook.reports.files.inputs import read_inputs
from webhook.reports.limits import LimitsReport, build_limits_report, build_limits_report_from_files
from webhook.reports.model import Report, compute_exit_status
from webhook.reports.state import load_state_from_files

if TYPE_CHECKING:
    from webhook.reports.live.reader import ClusterReader


@click.command("limits")
@options.add_scope_options
@click.option(
    "-f",
    "--filename",
    "paths",
    metavar="PATH",
    type=options.PATH_TYPE,
    multiple=True,
    help="Read manifests instead of a cluster.",
)
@options.add_kubernetes_version_option
@options.add_config_option
@options.add_output_option("json", "yaml")
@options.add_strict_option
@options.add_kubeconfig_options
@options.add_install_namespace_option
def command(
    paths: tuple[str, ...],
    minor_version: int | None,
    config: str | None,
    output: str,
    strict: bool,
    install_namespace: str,
    **scope_options: Any,
) -> None:
    """Show the constraints and defaults of LimitRanges."""
    if paths and (scope_options["kubeconfig"] or scope_options["context"] or scope_options["all_namespaces"]):
        raise click.UsageError("-f reads no cluster, so it cannot be combined with -A, --kubeconfig or --context")
    if minor_version and not paths:
        raise click.UsageError("--kubernetes-version requires -f")
    config_override = load_config(config) if config else None
    if paths:
        namespace = scope_options["namespace"] or "default"
        inputs = read_inputs(paths, namespace)
        cluster_state = load_state_from_files(inputs, install_namespace, config_override)
        cluster_state.snapshot.minor_version = minor_version or cluster_state.snapshot.minor_version
        report = build_limits_report_from_files(cluster_state, inputs, namespace)
    else:
        # Imported late, so that -f does not import `kubernetes`.
        from webhook.cli.connection import run_with_reader
        from webhook.reports.live.state import load_limits_state

        async def fetch_report(reader: "ClusterReader") -> LimitsReport:
            live_state = await load_limits_state(reader, install_namespace, config_override)
            return build_limits_report(live_state, reader.namespaces)

        report = run_with_reader(fetch_report, **scope_options)
    if output in ("json", "yaml"):
        terminal.print_report(report, output)
    else:
        terminal.print_blocks(render_limits_report(report))
    print_input_errors(Report(findings=report.findings))
    sys.exit(compute_exit_status(report.list_all_findings(), strict=strict))
