import asyncio

import click

from webhook.cli import options
from webhook.cluster.auth.credentials import InClusterSource, KubeconfigSource
from webhook.cluster.client import ApiClient
from webhook.controllers.upkeep.orphans import roll_back_orphaned_moves


@click.command("cleanup")
@options.add_kubeconfig_options
@click.option("--in-cluster", is_flag=True, help="Connect as the ServiceAccount of the pod that this runs in.")
def command(kubeconfig: str | None, context: str | None, in_cluster: bool) -> None:
    """Roll back unfinished moves, as after an uninstall.

    In all namespaces, evicts each standby pod within its PodDisruptionBudget, and returns each detached pod to its
    ReplicaSet.
    """
    if in_cluster and (kubeconfig or context):
        raise click.UsageError("--in-cluster cannot be combined with --kubeconfig or --context")
    asyncio.run(_roll_back_moves(InClusterSource() if in_cluster else KubeconfigSource(kubeconfig, context)))


async def _roll_back_moves(source: InClusterSource | KubeconfigSource) -> None:
    async with ApiClient(source) as client:
        async for pod in roll_back_orphaned_moves(client):
            click.echo(f"Rolled back the move of pod {pod.namespace}/{pod.name}.")
        click.echo(f"No unfinished move remains in the cluster at {client.host}.")
