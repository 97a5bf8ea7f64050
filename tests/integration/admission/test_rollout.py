"""Runs the rollout procedure of docs/install.md on a fully allocated node, with the real scheduler."""

import json

import pytest
import yaml

from tests.support.command import run_podwright
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

OBSERVE_CONFIG = yaml.safe_load((REPOSITORY_ROOT / "manifests" / "examples" / "observe.yaml").read_text())
ONE_CPU_CONTAINER = build_container(requests={"cpu": "1"})


@pytest.fixture(scope="module")
def cluster(scheduled_cluster):
    return scheduled_cluster


def build_final_config(class_suffix):
    """Return a config in which priority decreases from namespace `bank` to `shop` to `batch`."""
    overrides = [{"namespaces": [name], "priority": {"default": name + class_suffix}} for name in ("bank", "batch")]
    return {"priority": {"default": "shop" + class_suffix}, "overrides": overrides}


def build_rollout_config(config):
    return config | OBSERVE_CONFIG | {"overrides": OBSERVE_CONFIG["overrides"] + config["overrides"]}


def fetch_priorities(cluster, namespace):
    """Return the priority of each scheduled pod in `namespace`, by UID."""
    pods = cluster.api.list_objects("Pod", namespace)
    return {pod["metadata"]["uid"]: pod["spec"]["priority"] for pod in pods if pod["spec"].get("nodeName")}


def restart_pods(cluster, namespace, priority):
    cluster.api.delete("Pod", namespace=namespace)
    wait_until(lambda: list(fetch_priorities(cluster, namespace).values()) == [priority])


def enforce_namespace(cluster, namespace, priority):
    cluster.api.patch("Namespace", namespace, "", {"metadata": {"labels": {"podwright.dev/enforce": "true"}}})
    wait_until(lambda: cluster.dry_run_pod(namespace)["spec"]["priority"] == priority)


def trigger_preemption(cluster):
    """Create an extra pod in `shop`, delete it again, and return the namespaces whose pods it preempted."""
    initial_priorities = {
        namespace: fetch_priorities(cluster, namespace) for namespace in ("bank", "batch", "kube-system")
    }
    assert cluster.api.create(builders.build_pod("surge", "shop", ONE_CPU_CONTAINER))["spec"]["priority"] == 100

    def is_scheduling_finished():
        pod = cluster.api.get("Pod", "surge", "shop")
        conditions = pod["status"].get("conditions", ())
        is_unschedulable = any(condition.get("reason") == "Unschedulable" for condition in conditions)
        return pod["spec"].get("nodeName") or (is_unschedulable and not pod["status"].get("nominatedNodeName"))

    wait_until(is_scheduling_finished)
    victims = [
        namespace for namespace, pods in initial_priorities.items() if fetch_priorities(cluster, namespace) != pods
    ]
    cluster.api.delete("Pod", "surge", "shop")
    wait_until(lambda: all(fetch_priorities(cluster, namespace) for namespace in initial_priorities))
    return victims


def fetch_preemption_warnings(cluster, *arguments):
    report = json.loads(
        run_podwright(*arguments, "--kubeconfig", cluster.control_plane.kubeconfig, "-o", "json").stdout
    )
    findings = [finding for section in report.get("checks", [report]) for finding in section["findings"]]
    return "".join(finding["message"] for finding in findings if finding["id"] == "priority/outranks")


def test_rollout_preempts_only_what_final_config_allows(cluster, tmp_path):
    cluster.api.create(builders.build_node("full", cpu="3"))
    for name, value in (("bank", 1000), ("shop", 100), ("batch", 10)):
        cluster.control_plane.create_namespace(name)
        cluster.api.create(builders.build_priority_class(name, value))
        cluster.api.create(builders.build_priority_class(f"{name}-non-preempting", value, preemptionPolicy="Never"))
    for kind, name, namespace in (("StatefulSet", "db", "bank"), ("DaemonSet", "agent", "kube-system")):
        cluster.api.apply(builders.build_workload(kind, name, namespace, ONE_CPU_CONTAINER))
    cluster.api.apply(builders.build_workload("Deployment", "report", "batch", ONE_CPU_CONTAINER))
    wait_until(lambda: all(fetch_priorities(cluster, namespace) for namespace in ("bank", "batch", "kube-system")))
    (config_file := tmp_path / "final.yaml").write_text(json.dumps(build_final_config("")))
    audit_arguments = ("audit", "-A", "--config", config_file)
    warnings = fetch_preemption_warnings(cluster, *audit_arguments)
    assert "no class: StatefulSet bank/db, DaemonSet kube-system/agent, Deployment batch/report;" in warnings

    # Without step 1, a pod in `shop` preempts pods that have a higher priority in the final config. doctor warns.
    cluster.configure(**build_rollout_config(build_final_config("")))
    enforce_namespace(cluster, "batch", 10)
    restart_pods(cluster, "batch", 10)
    enforce_namespace(cluster, "shop", 100)
    assert fetch_preemption_warnings(cluster, "doctor").endswith("StatefulSet bank/db, DaemonSet kube-system/agent")
    assert trigger_preemption(cluster) in (["bank"], ["kube-system"])

    cluster.configure(**build_rollout_config(build_final_config("-non-preempting")))
    assert trigger_preemption(cluster) == []
    enforce_namespace(cluster, "bank", 1000)
    restart_pods(cluster, "bank", 1000)
    assert trigger_preemption(cluster) == []
    daemon_set = builders.build_workload(
        "DaemonSet", "agent", "kube-system", ONE_CPU_CONTAINER, priorityClassName="system-node-critical"
    )
    cluster.api.apply(daemon_set)
    wait_until(lambda: list(fetch_priorities(cluster, "kube-system").values()) == [2_000_001_000])
    cluster.configure(**build_final_config("-non-preempting"))
    assert trigger_preemption(cluster) == []

    assert fetch_preemption_warnings(cluster, *audit_arguments) == ""
    cluster.configure(**build_final_config(""))
    assert trigger_preemption(cluster) == ["batch"]
