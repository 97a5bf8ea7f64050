"""Runs a command against a cluster. Import lazily: importing the Kubernetes client takes longer than a `check`."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from webhook.cluster.auth.credentials import KubeconfigSource
from webhook.cluster.client import ApiClient
from webhook.output import terminal
from webhook.reports.live.reader import ClusterReader

_T = TypeVar("_T")


def run_with_client(kubeconfig: str | None, context: str | None, operation: Callable[[ApiClient], Awaitable[_T]]) -> _T:
    """Run `operation` in a new event loop, with a client for `context` in `kubeconfig`, and return its result."""

    async def run_operation() -> _T:
        async with ApiClient(KubeconfigSource(kubeconfig, context)) as client:
            result = await operation(client)
            _print_server_on_close(client.host)
            return result

    # Fetched objects live until the process exits. At 20,000 workloads, garbage collection takes a third of the time.
    gc.disable()
    return asyncio.run(run_operation())


def _print_server_on_close(host: str) -> None:
    """Print `host` after the current command's output, if the output format is `table`."""
    click_context = click.get_current_context(silent=True)
    if click_context and click_context.params.get("output") == "table":
        click_context.call_on_close(
            lambda: terminal.print_blocks([terminal.render_paragraph(f"Server: {host}", dim=True)])
        )


def run_with_reader(
    operation: Callable[[ClusterReader], Awaitable[_T]],
    *,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    all_namespaces: bool,
) -> _T:
    """Run `operation` with a reader of the selected namespaces, and return its result.

    The keyword arguments are the values of `options.add_kubeconfig_options` and `options.add_scope_options`.
    Raise `click.UsageError` if both `namespace` and `all_namespaces` are set.
    """
    if namespace and all_namespaces:
        raise click.UsageError("-n and -A are mutually exclusive")
    return run_with_client(
        kubeconfig,
        context,
        lambda client: operation(ClusterReader(client, None if all_namespaces else [namespace or client.namespace])),
    )
