import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import click
from rich.console import Console

from webhook.output.text.demo import build_comparison_table
from webhook.sandbox import demo
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.server import WebhookProcess


@click.command("demo")
@click.option("--keep", is_flag=True, help="Leave the cluster running until Ctrl-C, for inspection with kubectl.")
def command(keep: bool) -> None:
    """Show the same workloads without and with Podwright.

    Starts a real control plane on this machine; the first run downloads it (about 130 MB).
    """
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda received_signal, _frame: sys.exit(128 + received_signal))
    console = Console(highlight=False, markup=False)
    control_plane = ControlPlane()
    with ExitStack() as exit_stack:
        with _show_step_status("Starting etcd, kube-apiserver, kube-scheduler and kube-controller-manager"):
            exit_stack.enter_context(control_plane)
            demo.populate_cluster(control_plane)
        with _show_step_status("Running the workloads without Podwright"):
            without_webhook = demo.run_workloads(control_plane, "shop-before")
        with _show_step_status("Running them again with Podwright"):
            server = exit_stack.enter_context(
                WebhookProcess(control_plane.directory, f"--kubeconfig={control_plane.kubeconfig}")
            )
            server.register_webhooks(control_plane)
            with_webhook = demo.run_workloads(control_plane, "shop-after", server)
        console.print(build_comparison_table(without_webhook, with_webhook))
        if keep:
            _wait_for_interrupt(control_plane)


@contextmanager
def _show_step_status(description: str) -> Iterator[None]:
    """Show a spinner with `description` on stderr while the block runs, and print `description` afterwards."""
    stderr_console = Console(stderr=True, highlight=False)
    with stderr_console.status(description):
        yield
    stderr_console.print(description, style="dim")


def _wait_for_interrupt(control_plane: ControlPlane) -> None:
    click.echo("The cluster keeps running. In another terminal:\n")
    click.echo(f"  export KUBECONFIG={shlex.quote(str(control_plane.kubeconfig))}")
    click.echo(f'  export PATH="$PATH":{shlex.quote(str(control_plane.bin_directory))}')
    click.echo("  kubectl get pods -n shop-after -o wide")
    click.echo("  kubectl edit configmap podwright -n podwright\n\nCtrl-C stops it and removes its files.")
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
