import sys

import click

from webhook.cli import options
from webhook.cli.connection import run_with_client
from webhook.output import terminal
from webhook.output.text.doctor import render_doctor_report
from webhook.reports.doctor.report import run_doctor_checks
from webhook.reports.model import compute_exit_status


@click.command("doctor")
@options.add_namespace_option("The namespace for dry-run test pods. Defaults to a non-exempt namespace.")
@options.add_output_option("json", "yaml")
@options.add_strict_option
@options.add_kubeconfig_options
@options.add_install_namespace_option
def command(
    namespace: str | None,
    output: str,
    strict: bool,
    kubeconfig: str | None,
    context: str | None,
    install_namespace: str,
) -> None:
    """Check the installation, and the cluster against the config.

    Verifies with dry runs that the webhook mutates pods. Changes nothing in the cluster.
    """
    with terminal.show_progress_bar() as progress:
        report = run_with_client(
            kubeconfig, context, lambda client: run_doctor_checks(client, install_namespace, namespace, progress)
        )
    if output in ("json", "yaml"):
        terminal.print_report(report, output)
    else:
        terminal.print_blocks(render_doctor_report(report))
    sys.exit(compute_exit_status([finding for check in report.checks for finding in check.findings], strict=strict))
