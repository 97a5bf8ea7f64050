"""Creates a kind cluster with two workers in two zones, runs a command against it, and deletes it."""

import json
import os
import secrets
import subprocess
import sys
from dataclasses import asdict, dataclass

from tests.e2e.runner import BUSYBOX_IMAGE, CLUSTER_ENV_VAR, MARKER_CONFIG_MAP, ClusterDescription, run_checked
from tests.e2e.runner.images import ARCHIVE_NAMES, PREVIOUS_SOURCE_NAME, NodeImage
from tests.support.paths import REPOSITORY_ROOT
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.serializer import dump_yaml


@dataclass
class RunOptions:
    engine: str
    kind: str
    helm: str
    node_image: NodeImage
    # Runs in the repository root, with `CLUSTER_ENV_VAR` and KUBECONFIG set.
    command: list[str]


def run_on_cluster(options, run_directory):
    """Return the exit status of `options.command`. `run_directory` must contain the image archives."""
    os.environ.update(KIND_EXPERIMENTAL_PROVIDER=options.engine, KUBECACHEDIR=str(run_directory / "kubectl-cache"))
    # A unique name and a separate kubeconfig ensure that no other cluster is modified. The name does not contain
    # "podwright", since the uninstall tests search all cluster-scoped names for that.
    name = f"e2e-{secrets.token_hex(4)}"
    description = ClusterDescription(
        engine=options.engine,
        kubectl=options.node_image.kubectl,
        helm=options.helm,
        kubeconfig=str(run_directory / "kubeconfig"),
        control_plane_node=f"{name}-control-plane",
        workers=[f"{name}-worker", f"{name}-worker2"],
        placeholder_image=options.node_image.placeholder_image,
        previous_source_directory=str(run_directory / PREVIOUS_SOURCE_NAME),
        nonce=secrets.token_hex(),
    )
    cluster_flags = (f"--name={name}", f"--kubeconfig={description.kubeconfig}")
    try:
        create_flags = (*cluster_flags, f"--image={options.node_image.name}", "--config=-", "--retain")
        run_checked(options.kind, "create", "cluster", *create_flags, input=_render_config(options.node_image))
        for image, archive_name in ARCHIVE_NAMES.items():
            node_flags = () if image == BUSYBOX_IMAGE else (f"--nodes={','.join(description.workers)}",)
            load_arguments = ("load", "image-archive", f"--name={name}", *node_flags, run_directory / archive_name)
            run_checked(options.kind, *load_arguments)
        kubectl = (description.kubectl, f"--kubeconfig={description.kubeconfig}", "--namespace=kube-system")
        run_checked(*kubectl, "wait", "nodes", "--all", "--for=condition=Ready", "--timeout=5m")
        run_checked(*kubectl, "rollout", "status", "daemonset/kube-proxy", "--timeout=5m")
        run_checked(*kubectl, "create", "configmap", MARKER_CONFIG_MAP, f"--from-literal=nonce={description.nonce}")
        (description_file := run_directory / "cluster.json").write_text(json.dumps(asdict(description)))
        variables = {CLUSTER_ENV_VAR: str(description_file), "KUBECONFIG": description.kubeconfig}
        return subprocess.run(options.command, cwd=REPOSITORY_ROOT, env=os.environ | variables).returncode
    except subprocess.CalledProcessError as error:
        print(error, file=sys.stderr)
        _print_node_logs(options.engine, description.control_plane_node)
        return 1
    finally:
        run_checked(options.kind, "delete", "cluster", *cluster_flags)


def _render_config(node_image):
    workers = [{"role": "worker", "labels": {ZONE_LABEL: zone}} for zone in ("zone-a", "zone-b")]
    nodes = [{"role": "control-plane"}, *workers]
    config = {"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": nodes}
    return dump_yaml([config | node_image.cluster_config])


def _print_node_logs(engine, node):
    subprocess.run([engine, "logs", "--tail=20", node])
    subprocess.run([engine, "exec", node, "journalctl", "--lines=60", "--no-pager"])
