"""The `podwright explain` command."""

import click

from webhook.api.meta import ObjectRef
from webhook.cli import options, selection
from webhook.cli.connection import run_with_client
from webhook.cluster.client import ApiClient
from webhook.output import terminal
from webhook.output.text.explain import render_explanation
from webhook.reports.explain.report import Explanation, fetch_explanation
from webhook.reports.live.reader import ClusterReader


@click.command("explain")
@click.argument(
    "refs",
    metavar="TYPE/NAME",
    nargs=-1,
    required=True,
    callback=selection.parse_object_refs,
    shell_complete=selection.complete_type,
)
@options.add_namespace_option("The namespace of the object. Defaults to that of the kubeconfig context.")
@options.add_output_option("json", "yaml")
@options.add_kubeconfig_options
@options.add_install_namespace_option
def command(
    refs: list[ObjectRef],
    namespace: str | None,
    output: str,
    kubeconfig: str | None,
    context: str | None,
    install_namespace: str,
) -> None:
    """Show what Podwright did to a pod or workload, and why.

    Lists each value that Podwright set with its setting, what the next pod would get, where the replicas run, whether
    the workload survives the loss of a zone, and why its pods are moved or not. Read-only.

    TYPE is spelled as for kubectl, as in deploy/web, sts db or pod/web-7d4b9-x2x4z.
    """
    if len(refs) != 1 or not refs[0].name:
        raise click.UsageError("name exactly one object, as TYPE/NAME or TYPE NAME")

    async def explain_object(client: ApiClient) -> Explanation:
        ref = refs[0]._replace(namespace=namespace or client.namespace)
        return await fetch_explanation(ClusterReader(client, [ref.namespace]), ref, install_namespace)

    explanation = run_with_client(kubeconfig, context, explain_object)
    if output == "table":
        terminal.print_blocks(render_explanation(explanation))
    else:
        terminal.print_report(explanation, output)
