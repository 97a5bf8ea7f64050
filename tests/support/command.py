"""Runs the `podwright` command in a subprocess."""

import subprocess

from webhook.sandbox.server import PODWRIGHT_COMMAND


def run_podwright(*arguments, stdin=None, **options):
    """Return the completed process, after asserting that it printed no traceback. `options` go to `subprocess.run`."""
    process = subprocess.run(
        [*PODWRIGHT_COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=300, **options
    )
    assert "Traceback" not in process.stderr, process.stderr
    return process
