"""The `podwright` command."""

import errno
import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from webhook.errors import PodwrightError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Command NAME is the function `command` in `webhook.cli.NAME`. The summaries are duplicated here so that `--help`
# imports none of these modules, which would slow it from 0.06 s to 0.6 s.
COMMAND_SUMMARIES = {
    "demo": "Show the same workloads without and with Podwright.",
    "init": "Print an initial config for the cluster, with its rationale.",
    "check": "Show what admission would do to manifests, and why.",
    "limits": "Show the constraints and defaults of LimitRanges.",
    "static": "Check that static pods are marked critical, or mark them.",
    "audit": "Dry-run the next pod of every workload against the API server.",
    "topology": "Show where replicas run, and the impact of losing one domain.",
    "explain": "Show what Podwright did to a pod or workload, and why.",
    "doctor": "Check the installation, and the cluster against the config.",
    "serve": "Run the webhook.",
    "manifests": "Print the installation manifests as deterministic YAML.",
    "cleanup": "Roll back unfinished moves, as after an uninstall.",
    "certs": "Write ca.crt, tls.crt and tls.key for local use.",
    "completion": "Print the completion script for a shell.",
}
_WRITE_ERRNOS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CommandError(click.ClickException):
    exit_code = 2


class LazyCommandGroup(click.Group):
    """Imports only the invoked command, because importing the Kubernetes client takes longer than a `check`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_SUMMARIES:
            return None
        command: click.Command = importlib.import_module(f"webhook.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Pass the options before the command name on to the command, which validates them. Its own take precedence."""
        name, command, command_args = super().resolve_command(ctx, args)
        leading_options = [f"--{option}={value}" for option, value in ctx.params.items() if isinstance(value, str)]
        return name, command, leading_options + command_args

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = (name for name in COMMAND_SUMMARIES if name.startswith(incomplete))
        commands = [CompletionItem(name, help=COMMAND_SUMMARIES[name]) for name in names]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_on_write_error():  # `--help` and `--version` print during argument parsing.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _exit_on_write_error():
                return super().invoke(ctx)
        except PodwrightError as error:
            raise CommandError(str(error)) from None


@contextmanager
def _exit_on_write_error() -> Iterator[None]:
    """Exit with status 2 if writing the output fails. EPIPE, as after `| head`, prints no message."""
    try:
        yield
    except OSError as error:
        if error.errno not in _WRITE_ERRNOS:
            raise
        if error.errno != errno.EPIPE:
            with suppress(OSError):  # Standard error may be on the same full disk.
                click.echo(f"Error: cannot write {error.filename or 'the output'}: {error.strerror}", err=True)
        # Discard buffered output, or the flush at interpreter exit would raise the same error.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(CommandError.exit_code)


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("-n", "--namespace", metavar="NAME", help="The namespace for the command.")
@click.option("--kubeconfig", metavar="FILE", type=click.Path(readable=False), help="The kubeconfig for the command.")
@click.option("--context", metavar="NAME", help="The kubeconfig context for the command.")
@click.version_option(package_name="podwright", prog_name="podwright")
def main(**_leading_options: str | None) -> None:
    """Set the priority, topology spread and resource defaults of pods, and explain each change.

    Exit status: 0 success, 1 a denial or an error finding, 2 the command could not run.
    """
    # With PYTHONUNBUFFERED, a partial write to a full disk silently truncates the output. A BufferedWriter raises.
    if isinstance(raw_stdout := getattr(sys.stdout, "buffer", None), io.FileIO):
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw_stdout), sys.stdout.encoding, sys.stdout.errors)


def run_kubectl_plugin() -> None:
    """Run `main` as the executable `kubectl-podwright`, which kubectl starts for `kubectl podwright`."""
    main(prog_name="kubectl podwright")
