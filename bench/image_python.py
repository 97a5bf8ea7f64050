"""Runs the benchmarks on the Python version of the container image, with the locked dependencies."""

import os
import re
import subprocess
import sys
from pathlib import Path

from webhook.errors import PodwrightError
from webhook.sandbox.binaries import ensure_conda_environment

_PROJECT_DIRECTORY = Path(__file__).parent.parent


def read_image_python_version() -> str:
    """Return the Python version of the Dockerfile's default base image, such as "3.15"."""
    return re.search(r"BASE_IMAGE=\S*python:(\d+\.\d+)", (_PROJECT_DIRECTORY / "Dockerfile").read_text())[1]


def ensure_virtual_environment(version: str) -> Path:
    """Return the interpreter of a cached virtual environment with Python `version` and the locked dependencies."""
    # The build string excludes the free-threaded variant.
    package = f"python {version}.* *_cp{version.replace('.', '')}"
    bin_directory = ensure_conda_environment(f"python-{version}", package)
    environment_directory = bin_directory.parent / "venv"
    subprocess.run(
        [Path(sys.executable).with_name("uv"), "sync", "--quiet", "--locked", "--extra=dev"],
        cwd=_PROJECT_DIRECTORY,
        env=os.environ
        | {"UV_PYTHON": str(bin_directory / "python"), "UV_PROJECT_ENVIRONMENT": str(environment_directory)},
        check=True,
    )
    return environment_directory / "bin" / "python"


if __name__ == "__main__":
    try:
        interpreter = ensure_virtual_environment(read_image_python_version())
    except PodwrightError as error:
        raise SystemExit(f"Error: {error}") from None
    os.execv(interpreter, [interpreter, "-m", "bench", *sys.argv[1:]])
