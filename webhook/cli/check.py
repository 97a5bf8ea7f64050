"""The `podwright check` command."""

import gc
import sys
from functools import partial
from typing import TYPE_CHECKING

import click

from webhook.cli import options
from webhook.documents.config import load_config
from webhook.output import terminal
from webhook.output.sarif import build_sarif_log
from webhook.output.text.check import render_check_report
from webhook.output.text.results import print_input_errors
from webhook.reports.check import check_manifests
from webhook.reports.files.inputs import ManifestInputs, read_inputs
from webhook.reports.model import compute_exit_status
from webhook.reports.state import ClusterState, load_state_from_files

if TYPE_CHECKING:
    from webhook.cluster.client import ApiClient


@click.command("check")
@click.argument("paths", metavar="PATH...", type=options.PATH_TYPE, nargs=-1, required=True)
@options.add_config_option
@click.option(
    "--state", metavar="PATH", type=options.PATH_TYPE, multiple=True, help="Manifests that describe the whole cluster."
)
@click.option("--cluster", is_flag=True, help="Read the state and the config from the cluster.")
@options.add_kubernetes_version_option
@options.add_namespace_option("The namespace of manifests without metadata.namespace.")
@options.add_output_option("json", "yaml", "sarif")
@options.add_strict_option
@click.option("-q", "--quiet", is_flag=True, help="Omit changes, and pods without findings, from the table.")
@click.option("--skip-other-files", is_flag=True, help="Skip named files that are not Kubernetes manifests.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Exclude the files and directories that match.")
@options.add_kubeconfig_options
@options.add_install_namespace_option
def command(
    paths: tuple[str, ...],
    config: str | None,
    state: tuple[str, ...],
    cluster: bool,
    minor_version: int | None,
    namespace: str | None,
    output: str,
    strict: bool,
    quiet: bool,
    skip_other_files: bool,
    exclude: tuple[str, ...],
    kubeconfig: str | None,
    context: str | None,
    install_namespace: str,
) -> None:
    """Show what admission would do to manifests, and why.

    A PATH is a file, a directory, or - for standard input. LimitRanges, PriorityClasses, Namespaces, Nodes and a
    Podwright config among the manifests are added to the cluster state. Autoscalers and PodDisruptionBudgets are
    checked with their workloads.
    """
    if state and cluster:
        raise click.UsageError("--state and --cluster are mutually exclusive")
    if minor_version and cluster:
        raise click.UsageError("--kubernetes-version and --cluster are mutually exclusive")
    if (kubeconfig or context) and not cluster:
        raise click.UsageError("--kubeconfig and --context require --cluster")
    gc.disable()  # Every parsed object lives until exit, so garbage collection would free nothing.
    config_override = load_config(config) if config else None

    with terminal.show_progress_bar() as progress:
        read_manifests = partial(
            read_inputs, paths, exclude=exclude, skip_other_files=skip_other_files, progress=progress
        )
        if cluster:
            # Imported late, so that an offline check does not import `kubernetes`.
            from webhook.cli.connection import run_with_client
            from webhook.reports.live.state import load_check_state

            async def load_inputs_and_state(client: "ApiClient") -> tuple[str, ManifestInputs, ClusterState]:
                default_namespace = namespace or client.namespace
                inputs = read_manifests(default_namespace)
                live_state = await load_check_state(
                    client, inputs, default_namespace, install_namespace, config_override
                )
                return default_namespace, inputs, live_state

            namespace, inputs, cluster_state = run_with_client(kubeconfig, context, load_inputs_and_state)
        else:
            namespace = namespace or "default"
            inputs = read_manifests(namespace)
            state_inputs = read_inputs(state, namespace) if state else None
            cluster_state = load_state_from_files(inputs, install_namespace, config_override, state_inputs)
            cluster_state.snapshot.minor_version = minor_version or cluster_state.snapshot.minor_version
        report = check_manifests(inputs, cluster_state, namespace, progress)

    if output == "table":
        terminal.print_blocks(render_check_report(report, inputs.skipped_count, quiet=quiet))
    else:
        terminal.print_report(build_sarif_log(report, inputs) if output == "sarif" else report, output)
    print_input_errors(report)
    gc.freeze()  # The interpreter runs a final collection at exit, even if collection is disabled.
    sys.exit(compute_exit_status(report.iter_all_findings(), strict=strict))
