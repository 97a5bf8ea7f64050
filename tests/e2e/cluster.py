"""A client for the runner's cluster that uses kubectl, Helm and the container engine, as a user would."""

import json
import os
import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.runner import BUSYBOX_IMAGE, IMAGE
from tests.support.command import run_podwright
from tests.support.installed import run_command
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name, get_applied_annotation
from webhook.documents.serializer import dump_yaml
from webhook.install.names import APP_NAME
from webhook.sandbox import builders

# Long enough for an oversubscribed machine.
TIMEOUT_SECONDS = 240
EVACUATION_TAINT = "podwright.dev/evacuate:NoSchedule"


def build_busybox_container(*command, **fields):
    """Return a container that runs `command`, by default `sleep`."""
    return builders.build_container(image=BUSYBOX_IMAGE, command=list(command or ("sleep", "3600")), **fields)


def build_deployment(name, namespace, container, **fields):
    """Return a Deployment whose pods stop without a grace period, unless `fields` sets one."""
    fields = {"terminationGracePeriodSeconds": 0} | fields
    return builders.build_workload("Deployment", name, namespace, container, **fields)


def get_name(manifest):
    return manifest["metadata"]["name"]


def is_ready(pod_or_node):
    conditions = {condition["type"]: condition["status"] for condition in pod_or_node["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod_or_node["metadata"]


class KindCluster:
    def __init__(self, description):
        self.description = description
        self.workers = description.workers

    def run_kubectl(self, *arguments, **options):
        return run_command(
            self.description.kubectl, f"--kubeconfig={self.description.kubeconfig}", *arguments, **options
        )

    def run_helm(self, *arguments, **options):
        flags = (f"--kubeconfig={self.description.kubeconfig}", f"--namespace={APP_NAME}")
        return run_command(self.description.helm, *flags, *arguments, **options)

    def run_on_node(self, node, *command, stdin=""):
        return run_command(self.description.engine, "exec", "--interactive", node, *command, stdin=stdin).stdout

    def get(self, kind, name, namespace="default"):
        result = self.run_kubectl("get", kind, name, f"--namespace={namespace}", "--ignore-not-found", "--output=json")
        return json.loads(result.stdout or "null")

    def list_objects(self, kind, namespace, *flags):
        result = self.run_kubectl("get", kind, f"--namespace={namespace}", "--output=json", *flags)
        return json.loads(result.stdout)["items"]

    def list_event_messages(self, namespace, reason):
        events = self.list_objects("events", namespace, f"--field-selector=reason={reason}")
        return [event["message"] for event in events]

    def create(self, manifest, *flags):
        result = self.run_kubectl("create", "--filename=-", "--output=json", *flags, stdin=json.dumps(manifest))
        return json.loads(result.stdout)

    def create_namespace(self):
        name = get_name(self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": "test-"}}))
        wait_until(lambda: self.get("serviceaccount", "default", name), TIMEOUT_SECONDS)
        return name

    def fetch_node_ip(self, node):
        addresses = self.get("node", node)["status"]["addresses"]
        return next(address["address"] for address in addresses if address["type"] == "InternalIP")

    @contextmanager
    def cordon_node(self, node):
        self.run_kubectl("cordon", node)
        try:
            yield
        finally:
            self.run_kubectl("uncordon", node)

    @contextmanager
    def evacuate_node(self, node):
        self.run_kubectl("taint", "nodes", node, EVACUATION_TAINT)
        try:
            yield
        finally:
            self.run_kubectl("taint", "nodes", node, f"{EVACUATION_TAINT}-")

    @contextmanager
    def freeze_node(self, node):
        """Suspend every process of `node`. Its connections stay open, and get no response."""
        run_command(self.description.engine, "pause", node)
        try:
            yield
        finally:
            run_command(self.description.engine, "unpause", node)
            wait_until(lambda: not self.get("node", node)["spec"].get("taints"), TIMEOUT_SECONDS)

    def wait_for_rollout(self, name=APP_NAME, namespace=APP_NAME):
        flags = (f"--namespace={namespace}", f"--timeout={TIMEOUT_SECONDS}s")
        self.run_kubectl("rollout", "status", f"deployment/{name}", *flags)

    def install_podwright(self, **settings):
        """Install or reconfigure Podwright, with the RBAC rules and webhook configurations that `settings` need."""
        with tempfile.NamedTemporaryFile("w") as config:
            config.write(dump_yaml([{"kind": "Config", **settings}]))
            config.flush()
            manifests = run_podwright("manifests", f"--image={IMAGE}", f"--config={config.name}", check=True).stdout
        self.run_kubectl("apply", "--filename=-", stdin=manifests)
        self.wait_for_rollout()

    def uninstall_podwright(self, *, with_helm=False):
        """Run the commands of the section "Uninstall" of the installation guide."""
        section = (REPOSITORY_ROOT / "docs/install.md").read_text().partition("\n## Uninstall\n")[2]
        helm_script, manifests_script = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
        programs = (self.description.kubectl, self.description.helm, sys.executable)
        path = os.pathsep.join([*(str(Path(program).parent) for program in programs), os.environ["PATH"]])
        script = helm_script if with_helm else manifests_script
        run_command("sh", "-ec", script, PATH=path, KUBECONFIG=self.description.kubeconfig)

    def list_cluster_scoped_names(self):
        """Return the cluster-scoped objects whose name contains Podwright's, each as `resource/name`."""
        resources = self.run_kubectl("api-resources", "--verbs=list", "--namespaced=false", "--output=name").stdout
        names = self.run_kubectl("get", ",".join(resources.split()), "--output=name").stdout.split()
        return [name for name in names if APP_NAME in name]

    def fetch_replicas(self):
        pods = self.list_objects("pods", APP_NAME, "--selector=app.kubernetes.io/component=webhook")
        return {get_name(pod): pod for pod in pods}

    def find_leader(self):
        """Return the replica that holds the Lease, or None."""
        lease = self.get("lease", APP_NAME, APP_NAME)
        return lease and self.fetch_replicas().get(lease["spec"].get("holderIdentity", "").partition("/")[0])

    def fetch_replica_log(self, name):
        return self.run_kubectl("logs", name, f"--namespace={APP_NAME}").stdout

    def dry_run_pod(self, namespace):
        pod = builders.build_pod(generate_name("probe"), namespace, build_busybox_container())
        return self.create(pod, "--dry-run=server")

    def wait_for_mutation(self, namespace, source="limits.defaults"):
        """Wait until five consecutive pods are mutated by the setting `source`."""
        wait_until(
            lambda: all(source in get_applied_annotation(self.dry_run_pod(namespace)) for _ in range(5)),
            TIMEOUT_SECONDS,
        )

    def dry_run_pods_until_replaced(self, namespace, old_replicas):
        """Dry-run pods until none of `old_replicas` exists, and return the admitted pods."""
        pods = []

        def are_all_replicas_replaced():
            pods.extend(self.dry_run_pod(namespace) for _ in range(5))
            return not old_replicas.keys() & self.fetch_replicas().keys()

        wait_until(are_all_replicas_replaced, TIMEOUT_SECONDS)
        print(f"{len(pods)} pods were sent during the rollout")
        return pods
