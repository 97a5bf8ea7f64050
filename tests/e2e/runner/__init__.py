"""Creates a kind cluster, runs the suite against it, and deletes it. This module is shared with the suite."""

import subprocess
from dataclasses import dataclass

IMAGE = "localhost/podwright:test"
BUSYBOX_IMAGE = "localhost/busybox:test"
# The release that the upgrade test starts from.
PREVIOUS_COMMIT = "e0ba6a5"
PREVIOUS_IMAGE = f"localhost/podwright:{PREVIOUS_COMMIT}"
# Holds the path of a JSON `ClusterDescription`. The suite reads only the kubeconfig that is named there.
CLUSTER_ENV_VAR = "PODWRIGHT_TEST_CLUSTER"
MARKER_CONFIG_MAP = "podwright-test-cluster"


@dataclass
class ClusterDescription:
    engine: str
    kubectl: str
    helm: str
    kubeconfig: str
    # Each node's name is also that of its container. Each worker is in its own zone.
    control_plane_node: str
    workers: list[str]
    placeholder_image: str
    # The source tree at `PREVIOUS_COMMIT`.
    previous_source_directory: str
    # Also stored in `MARKER_CONFIG_MAP`, which proves that the kubeconfig points to the runner's cluster.
    nonce: str


def run_checked(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, **options)


def capture_output(*command, **options):
    return run_checked(*command, stdout=subprocess.PIPE, **options).stdout.strip()
