import sys

import click

from webhook.api.features import NEWEST_MINOR_VERSION
from webhook.cli import options
from webhook.documents.files import read_bytes
from webhook.errors import PodwrightError
from webhook.formatting import escape_control_characters
from webhook.output import terminal
from webhook.output.text.results import print_input_errors
from webhook.output.text.static import render_static_report
from webhook.reports.model import compute_exit_status
from webhook.reports.static.report import check_static_pods


@click.command("static")
@click.argument("paths", metavar="PATH...", type=options.PATH_TYPE, nargs=-1, required=True)
@click.option(
    "--write", is_flag=True, help="Edit the files in place. The kubelet restarts the pod of each changed file."
)
@options.add_strict_option
@options.add_kubernetes_version_option
def command(paths: tuple[str, ...], write: bool, strict: bool, minor_version: int | None) -> None:
    """Check that static pods are marked critical, or mark them.

    A PATH is a file, or a directory such as /etc/kubernetes/manifests.
    """
    if write and "-" in paths:
        raise click.UsageError("--write requires files, not standard input")
    original_contents: dict[str, bytes] = {}
    try:
        report = check_static_pods(
            paths, write=write, original_contents=original_contents, minor_version=minor_version or NEWEST_MINOR_VERSION
        )
        terminal.print_blocks(render_static_report(report))
    except KeyboardInterrupt:
        if not write:
            raise
        raise PodwrightError(_format_interrupt_message(original_contents)) from None
    print_input_errors(report)
    sys.exit(compute_exit_status(report.iter_all_findings(), strict=strict))


def _format_interrupt_message(original_contents: dict[str, bytes]) -> str:
    """List the files that differ from `original_contents`, which maps each path to its bytes before the write.

    Contents are compared because SIGINT can arrive just before or just after a file is replaced.
    """
    changed_paths = [path for path, content in original_contents.items() if read_bytes(path) != content]
    if changed_paths:
        lines = (f"  {escape_control_characters(path)}" for path in changed_paths)
        return "\n".join(["interrupted. These files were changed, and the kubelet restarts their pods:", *lines])
    return "interrupted. No file was changed."
