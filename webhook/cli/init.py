import click

from webhook.cli import options
from webhook.cli.connection import run_with_client
from webhook.output import terminal
from webhook.reports.init.report import generate_initial_config
from webhook.reports.init.yaml_writer import render_helm_values
from webhook.reports.live.reader import ClusterReader


@click.command("init")
@click.option(
    "-o",
    "--output",
    type=click.Choice(("config", "helm-values")),
    default="config",
    help="The output format: a config file, or a values file for helm -f.",
)
@options.add_kubeconfig_options
@options.add_install_namespace_option
def command(output: str, kubeconfig: str | None, context: str | None, install_namespace: str) -> None:
    """Print an initial config for the cluster, with its rationale.

    Read-only. The config has mode: observe; with mode: enforce, it denies no workload that is currently running.
    """
    with terminal.show_progress_bar() as progress:
        config_text = run_with_client(
            kubeconfig,
            context,
            lambda client: generate_initial_config(ClusterReader(client, None), install_namespace, progress),
        )
    output_text = render_helm_values(config_text) if output == "helm-values" else config_text
    click.echo(output_text.encode(), nl=False)
