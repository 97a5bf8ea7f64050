import sys
from typing import Any

import click

from webhook.cli import options
from webhook.cli.connection import run_with_reader
from webhook.cli.selection import add_selection_parameters
from webhook.documents.config import load_config
from webhook.output import terminal
from webhook.output.html.page import render_audit_page
from webhook.output.policy_report import build_policy_reports
from webhook.output.text.audit import render_audit_report
from webhook.reports.audit.report import audit_workloads
from webhook.reports.live.selection import WorkloadSelection
from webhook.reports.model import compute_exit_status


@click.command("audit")
@add_selection_parameters
@options.add_scope_options
@click.option("--config", metavar="FILE", type=options.PATH_TYPE, help="Also show what this config would change.")
@options.add_output_option("json", "yaml", "html", "policyreport")
@options.add_strict_option
@options.add_kubeconfig_options
@options.add_install_namespace_option
def command(
    selection: WorkloadSelection,
    config: str | None,
    output: str,
    strict: bool,
    install_namespace: str,
    **scope_options: Any,
) -> None:
    """Dry-run the next pod of every workload against the API server.

    Finds workloads that are at risk or skewed, pods that would be denied or mutated on restart, and a webhook that does
    not mutate pods. Persists nothing in the cluster, but a dry run requires permission to create pods.
    """
    candidate_config = load_config(config) if config else None
    with terminal.show_progress_bar() as progress:
        audit = run_with_reader(
            lambda reader: audit_workloads(
                reader,
                install_namespace,
                candidate_config,
                progress,
                include_outages=output == "html",
                selection=selection,
            ),
            **scope_options,
        )
    match output:
        case "json" | "yaml":
            terminal.print_report(audit.report, output)
        case "html":
            click.echo(render_audit_page(audit).encode())
        case "policyreport":
            terminal.print_yaml(build_policy_reports(audit))
        case _:
            terminal.print_blocks(render_audit_report(audit.report, audit.topology))
    sys.exit(compute_exit_status(audit.report.iter_all_findings(), strict=strict))
