"""The image source `registry`: kind's own node image, and the base images of Docker Hub."""

import os
import shutil

from tests.e2e.runner import BUSYBOX_IMAGE, capture_output, run_checked
from tests.e2e.runner.images import ARCHIVE_NAMES, NodeImage, prepare_build_contexts
from webhook.policy.config import HostsConfig
from webhook.sandbox.binaries import ensure_conda_environment

_BUSYBOX_SOURCE = "docker.io/library/busybox:1.37"


def prepare_images(engine, run_directory):
    """Write the archives of `ARCHIVE_NAMES` to `run_directory`, and return the `NodeImage`."""
    for image, context in prepare_build_contexts(run_directory).items():
        run_checked(engine, "build", "--tag", image, context)
    run_checked(engine, "pull", _BUSYBOX_SOURCE)
    run_checked(engine, "tag", _BUSYBOX_SOURCE, BUSYBOX_IMAGE)
    save_flags = []
    if engine == "docker":
        # With Docker's containerd image store, an archive otherwise refers to platforms that were never pulled.
        platform = capture_output("docker", "version", "--format={{.Server.Os}}/{{.Server.Arch}}")
        save_flags.append(f"--platform={platform}")
    for image, name in ARCHIVE_NAMES.items():
        run_checked(engine, "save", *save_flags, f"--output={run_directory / name}", image)
    kubectl = shutil.which("kubectl") or ensure_conda_environment("kubectl", "kubernetes-client") / "kubectl"
    return NodeImage(os.environ.get("KIND_NODE_IMAGE", ""), str(kubectl), HostsConfig().placeholder_image)
