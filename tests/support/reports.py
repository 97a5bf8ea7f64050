"""Runs the report commands in the test process, which avoids starting an interpreter for each call."""

import gc
import json
from contextlib import contextmanager

from click.testing import CliRunner

from tests.support.wait import wait_until
from webhook.api.kinds import API_RESOURCES
from webhook.api.pod_templates import build_pod_from_manifest, is_pod_or_workload
from webhook.cli.main import main
from webhook.documents.files import read_manifests
from webhook.documents.parser import Document
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders


def run_cli(*arguments, stdin=None):
    """Run `podwright` with `arguments` and return click's result. `stdin` is text or a list of manifests."""
    text = dump_yaml(stdin) if isinstance(stdin, list) else stdin
    try:
        return CliRunner().invoke(main, list(map(str, arguments)), text, {"COLUMNS": "80"}, catch_exceptions=False)
    finally:
        gc.unfreeze()
        gc.enable()


def run_json_report(*arguments, stdin=None):
    """Return the parsed output of `-o json`, plus `status` (the exit code) and `by_name` (the results by name)."""
    invocation = run_cli(*arguments, "-o", "json", stdin=stdin)
    assert invocation.stdout, invocation.stderr
    report = json.loads(invocation.stdout)
    results_by_name = {result.get("name"): result for result in report["results"]}
    return report | {"status": invocation.exit_code, "by_name": results_by_name}


def get_finding_ids(result):
    return [finding["id"] for finding in result["findings"]]


def join_finding_messages(result):
    return "\n".join(finding["message"] for finding in result["findings"])


def normalize_whitespace(output):
    """Collapse all whitespace in `output`, so that assertions do not depend on line wrapping."""
    return " ".join(output.split())


def load_valid_manifests(api, corpus, namespace, validation_namespace=None):
    """Return the valid pods and workloads in `corpus`, moved to `namespace`, and create their ServiceAccounts.

    A manifest is valid if a dry run in `validation_namespace`, by default `namespace`, succeeds.
    """
    valid_manifests = []
    for document in read_manifests([str(corpus)]):
        if not isinstance(document, Document) or not is_pod_or_workload(manifest := document.value):
            continue
        if manifest["apiVersion"] != API_RESOURCES[manifest["kind"]].api_version:
            continue
        manifest["metadata"] |= {
            "name": f"{manifest['metadata'].get('name')}-{len(valid_manifests)}",
            "namespace": validation_namespace or namespace,
        }
        spec = build_pod_from_manifest(manifest, namespace)["spec"]
        if account := spec.get("serviceAccountName") or spec.get("serviceAccount"):
            api.try_create(builders.build_manifest("ServiceAccount", account, namespace))
        response = api.try_create(manifest, dry_run=True)
        # A reference to a PriorityClass that is missing from this cluster does not make the manifest invalid.
        if response.ok or "no PriorityClass" in response.message:
            manifest["metadata"]["namespace"] = namespace
            valid_manifests.append(manifest)
    return valid_manifests


def deploy_workloads(cluster, *manifests, pod_count):
    """Create `manifests` and return the pods in their namespace once `pod_count` of them are scheduled."""
    for manifest in manifests:
        cluster.api.create(manifest)

    def list_pods_if_scheduled():
        pods = cluster.api.list_objects("Pod", manifests[0]["metadata"]["namespace"])
        return pods if sum("nodeName" in pod["spec"] for pod in pods) == pod_count else None

    return wait_until(list_pods_if_scheduled)


def run_audit(cluster, namespace, *options):
    return run_json_report("audit", "-n", namespace, f"--kubeconfig={cluster.control_plane.kubeconfig}", *options)


def run_text_report(cluster, command, namespace, *options):
    return run_cli(command, "-n", namespace, f"--kubeconfig={cluster.control_plane.kubeconfig}", *options).stdout


def get_messages_by_name(report):
    """Return the joined finding messages of each result that has findings, by result name."""
    return {result["name"]: join_finding_messages(result) for result in report["results"] if result["findings"]}


@contextmanager
def stop_webhook_temporarily(cluster):
    cluster.server.child.kill()
    try:
        yield
    finally:
        cluster.server.start()
        cluster.server.child.wait_until(cluster.server.is_ready)
