import sys
from typing import Any

import click

from webhook.api.selectors import is_label_key
from webhook.cli import options
from webhook.cli.connection import run_with_reader
from webhook.cli.selection import add_selection_parameters
from webhook.errors import PodwrightError
from webhook.output import terminal
from webhook.output.text.topology import render_topology_report
from webhook.reports.live.selection import WorkloadSelection
from webhook.reports.topology.report import fetch_topology_report, is_report_incomplete


def _validate_label_keys(
    _context: click.Context, _parameter: click.Parameter, keys: tuple[str, ...]
) -> tuple[str, ...]:
    for key in keys:
        if not is_label_key(key):
            raise click.BadParameter(f"{key!r} is not a label key")
    return keys


@click.command("topology")
@add_selection_parameters
@options.add_scope_options
@click.option(
    "--level",
    "topology_keys",
    multiple=True,
    metavar="KEY",
    callback=_validate_label_keys,
    help="Evaluate and show only these topology keys (node labels).",
)
@click.option("--all", "show_all", is_flag=True, help="Also show healthy workloads, every key and every domain.")
@options.add_output_option("json", "yaml")
@click.option("--strict", is_flag=True, help="Exit with status 1 if a workload is at risk or skewed.")
@options.add_kubeconfig_options
@options.add_install_namespace_option
def command(
    selection: WorkloadSelection,
    topology_keys: tuple[str, ...],
    show_all: bool,
    output: str,
    strict: bool,
    install_namespace: str,
    **scope_options: Any,
) -> None:
    """Show where replicas run, and the impact of losing one domain."""
    with terminal.show_progress_bar() as progress:
        report = run_with_reader(
            lambda reader: fetch_topology_report(reader, install_namespace, topology_keys, progress, selection),
            **scope_options,
        )
    if output in ("json", "yaml"):
        terminal.print_report(report, output)
    else:
        terminal.print_blocks(render_topology_report(report, show_all=show_all))
    if strict and is_report_incomplete(report.findings):
        raise PodwrightError("the report is incomplete, so --strict cannot determine the exit status; see its warnings")
    sys.exit(int(strict and any(workload.at_risk or workload.skewed for workload in report.results)))
