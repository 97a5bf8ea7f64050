"""The exit status and error message when writing the output fails."""

import os
import resource
import subprocess
from pathlib import Path

import pytest

from webhook.sandbox.server import PODWRIGHT_COMMAND

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"
FULL_DEVICE = Path("/dev/full")
requires_full_device = pytest.mark.skipif(not FULL_DEVICE.exists(), reason="/dev/full does not exist")


def run_with_stdout(stdout, command, stderr=subprocess.PIPE, **options):
    process = subprocess.run(
        [*PODWRIGHT_COMMAND, *command.split()], stdout=stdout, stderr=stderr, text=True, cwd=EXAMPLES, **options
    )
    return process.returncode, process.stderr


@requires_full_device
@pytest.mark.parametrize(
    "command", ["--help", "static --help", "check shop.yaml -o yaml", "limits -f cluster.yaml", "manifests"]
)
def test_command_prints_one_error_line_when_disk_is_full(command):
    with FULL_DEVICE.open("w") as full_device:
        assert run_with_stdout(full_device, command) == (2, "Error: cannot write the output: No space left on device\n")


@requires_full_device
def test_command_exits_with_status_2_when_stderr_is_also_full():
    with FULL_DEVICE.open("w") as full_device:
        assert run_with_stdout(full_device, "static static-pod.yaml", stderr=full_device) == (2, None)


@pytest.mark.parametrize("command", ["--version", "check shop.yaml -o json"])
def test_command_prints_no_error_when_pipe_is_closed(command):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "w") as pipe:
        assert run_with_stdout(pipe, command) == (2, "")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_command_fails_when_output_is_truncated(tmp_path, unbuffered):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
    with (tmp_path / "report").open("w") as file:
        actual = run_with_stdout(file, "check shop.yaml -o json", env=environment, preexec_fn=limit_file_size)
    assert actual == (2, "Error: cannot write the output: File too large\n")
