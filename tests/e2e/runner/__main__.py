"""Runs the end-to-end suite on kind. Arguments that are not listed here are passed to pytest."""

import argparse
import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.runner import isolation, kind, packages, registry
from tests.support.tools import ensure_helm, ensure_kind

_DEBIAN_PACKAGES = "aardvark-dns buildah conmon debootstrap iproute2 iptables netavark podman runc tini"
_PACKAGES_REQUIREMENTS = f"root and these Debian packages: {_DEBIAN_PACKAGES}"
_OPTIONS_FILE_NAME = "options.pickle"


def main():
    # By default, SIGTERM would skip the deletion of the cluster.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments, pytest_arguments = _parse_arguments()
    if run_directory := arguments.isolated_run_directory:
        isolation.configure_namespaces(run_directory, packages.IMAGE_STORE)
        return kind.run_on_cluster(pickle.loads((run_directory / _OPTIONS_FILE_NAME).read_bytes()), run_directory)

    use_packages = _should_use_packages(arguments.images)
    engine = _select_engine(use_packages)
    command = [sys.executable, "-m", "pytest", "tests/e2e", "--verbose", *pytest_arguments]
    if arguments.shell:
        command = [os.environ.get("SHELL", "sh")]
    kind_binary, helm_binary = str(ensure_kind()), str(ensure_helm())
    packages.CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (
        (packages.CACHE_DIRECTORY / ".lock").open("w") as lock,
        tempfile.TemporaryDirectory(prefix="podwright-kind-") as directory,
    ):
        # Concurrent runs would replace each other's images, since the tags are fixed.
        fcntl.flock(lock, fcntl.LOCK_EX)
        run_directory = Path(directory)
        node_image = (packages if use_packages else registry).prepare_images(engine, run_directory)
        options = kind.RunOptions(engine, kind_binary, helm_binary, node_image, command)
        if not use_packages or engine == "docker":
            return kind.run_on_cluster(options, run_directory)
        (run_directory / _OPTIONS_FILE_NAME).write_bytes(pickle.dumps(options))
        return isolation.run_in_namespaces(sys.executable, "-m", __package__, f"--isolated-run-directory={directory}")


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="make test-kind ARGS=", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--images",
        choices=("registry", "packages"),
        help=f"the source of the images. The default is packages if KIND_NODE_IMAGE is unset and its requirements "
        f"are met: {_PACKAGES_REQUIREMENTS}",
    )
    parser.add_argument("--shell", action="store_true", help="run a shell instead of pytest, to reuse one cluster")
    parser.add_argument("--isolated-run-directory", type=Path, help=argparse.SUPPRESS)
    return parser.parse_known_args()


def _should_use_packages(image_source):
    programs = ("buildah", "debootstrap", "ip", "iptables", "runc", "tini")
    can_build = os.geteuid() == 0 and all(map(shutil.which, programs))
    if image_source == "packages" and not can_build:
        sys.exit(f"--images=packages requires {_PACKAGES_REQUIREMENTS}")
    return image_source == "packages" if image_source else can_build and not os.environ.get("KIND_NODE_IMAGE")


def _select_engine(use_packages):
    """Return KIND_EXPERIMENTAL_PROVIDER, or else the first usable engine. Only Podman can be isolated from the host."""
    requested_engine = os.environ.get("KIND_EXPERIMENTAL_PROVIDER")
    default_engines = ["podman", "docker"] if use_packages else ["docker", "podman"]
    engines = [requested_engine] if requested_engine else default_engines
    for engine in filter(shutil.which, engines):
        # Docker's client can be installed without a daemon.
        if engine != "docker" or subprocess.run([engine, "version"], capture_output=True).returncode == 0:
            return engine
    sys.exit(
        f"No container engine is usable; tried {' and '.join(engines)}. "
        f"Without a registry, the suite requires {_PACKAGES_REQUIREMENTS}"
    )


if __name__ == "__main__":
    sys.exit(main())
