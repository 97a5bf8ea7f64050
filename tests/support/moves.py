"""A cluster of three racks, and the skewed Deployments and observations that the tests of moves share."""

from contextlib import contextmanager

from tests.support.installed import run_command
from tests.support.upkeep import (
    SMALL_CONTAINER,
    build_upkeep_config,
    create_filler_pods,
    delete_filler_pods,
    find_skewed_apps,
    is_pod_ready,
    list_pods,
    list_rack_nodes,
    start_upkeep_cluster,
)
from tests.support.wait import wait_until
from webhook.api.annotations import MOVING_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION, set_pod_readiness
from webhook.sandbox.workloads import wait_for_rollouts

MOVE_CONFIG = build_upkeep_config("move")
# Pods with these annotations become ready only through `mark_pods_ready`.
MANUAL_READINESS = {READY_AFTER_ANNOTATION: "never"}
STANDARD_PRIORITY = 100


@contextmanager
def start_move_cluster(version):
    """Yield a cluster with the nodes a0, a1, b2, b3, c4 and c5, and the PriorityClass `standard`."""
    with start_upkeep_cluster(version, MOVE_CONFIG) as cluster:
        for index, rack in enumerate("aabbcc"):
            cluster.api.create(builders.build_node(f"{rack}{index}", {RACK_LABEL: rack}, cpu="16"))
        cluster.api.create(builders.build_priority_class("standard", STANDARD_PRIORITY))
        yield cluster


def with_move_after(config, move_after):
    return config | {"upkeep": config["upkeep"] | {"moveAfter": move_after}}


def build_deployment(name, namespace, annotations=None, *, replicas=3, container=SMALL_CONTAINER, spec=None, **fields):
    """Build a Deployment. `spec` is added to its own spec, and `fields` are those of `builders.build_workload`."""
    deployment = builders.build_workload("Deployment", name, namespace, container, replicas=replicas, **fields)
    deployment["spec"]["template"]["metadata"]["annotations"] = annotations or {}
    deployment["spec"] |= spec or {}
    return deployment


def build_slow_stopping_container(seconds):
    return SMALL_CONTAINER | {"lifecycle": {"preStop": {"sleep": {"seconds": seconds}}}}


def create_budget(cluster, namespace, app, **spec):
    """Create a PodDisruptionBudget for `app`, and wait until its status is computed."""
    spec["selector"] = {"matchLabels": {"app": app}}
    cluster.api.create(builders.build_manifest("PodDisruptionBudget", app, namespace, spec=spec))
    wait_until(lambda: cluster.api.get("PodDisruptionBudget", app, namespace)["status"]["currentHealthy"])


@contextmanager
def concentrate_in_rack_a(cluster, *workloads, config=MOVE_CONFIG):
    """Create `workloads` with all pods ready in rack a. Moves become due when the block ends, under `config`."""
    cluster.configure(**with_move_after(config, "1h"))
    create_filler_pods(cluster, target_nodes := list_rack_nodes(cluster, "b", "c"))
    for workload in workloads:
        cluster.api.create(workload)
    namespace, apps = workloads[0]["metadata"]["namespace"], {workload["metadata"]["name"] for workload in workloads}
    replica_count = sum(workload["spec"]["replicas"] for workload in workloads)

    def are_workloads_available():
        mark_pods_ready(cluster, namespace)
        ready_pods = [pod for pod in list_pods(cluster, namespace) if is_pod_ready(pod) and get_app(pod) in apps]
        deployments = cluster.api.list_objects("Deployment", namespace)
        return len(ready_pods) == replica_count and all(
            deployment["status"].get("availableReplicas") == deployment["spec"]["replicas"]
            for deployment in deployments
        )

    wait_until(are_workloads_available, 60)
    delete_filler_pods(cluster, target_nodes)
    yield
    cluster.configure(**config)


def mark_pods_ready(cluster, namespace):
    """Mark the scheduled pods that have MANUAL_READINESS as ready, unless they were started before."""
    for pod in list_pods(cluster, namespace):
        is_manual = MANUAL_READINESS.items() <= pod["metadata"].get("annotations", {}).items()
        if is_manual and "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
            set_pod_readiness(cluster.api, pod["metadata"])


def get_app(pod):
    return pod["metadata"]["labels"]["app"]


def list_pod_names(cluster, namespace, app=None):
    return {pod["metadata"]["name"] for pod in list_pods(cluster, namespace) if app in (None, get_app(pod))}


def list_standbys(cluster, namespace):
    return [pod for pod in list_pods(cluster, namespace) if MOVING_LABEL in pod["metadata"]["labels"]]


def wait_for_standby(cluster, namespace, app="web"):
    """Return the standby of `app` once it is scheduled."""

    def find_standby():
        standbys = list_standbys(cluster, namespace)
        return next((pod for pod in standbys if get_app(pod) == app and "nodeName" in pod["spec"]), None)

    return wait_until(find_standby)


def list_event_messages(cluster, namespace, reason, app=None):
    """Return the messages of the Events with `reason` on the workload `app`, or on any workload, oldest first."""
    events = cluster.api.list_objects("Event", namespace, fieldSelector=f"reason={reason}")
    events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
    return [event["message"] for event in events if app in (None, event["involvedObject"]["name"])]


def wait_for_event(cluster, namespace, reason, app="web"):
    """Return the message of the first Event with `reason` on the workload `app`."""
    return wait_until(lambda: list_event_messages(cluster, namespace, reason, app))[0]


def wait_for_old_pod_name(cluster, namespace, app="web"):
    """Return the name of the pod that the first move of `app` replaces."""
    return wait_for_event(cluster, namespace, "Moving", app).removeprefix("replacing pod ").partition(":")[0]


def wait_until_rebalanced(cluster, namespace):
    """Wait until no Deployment is skewed, and assert that each has exactly its desired pods, under a ReplicaSet."""
    desired_count = sum(item["spec"]["replicas"] for item in cluster.api.list_objects("Deployment", namespace))

    def is_rebalanced():
        mark_pods_ready(cluster, namespace)
        pods = cluster.api.list_objects("Pod", namespace)
        are_ready = len(pods) == desired_count and all(map(is_pod_ready, pods))
        return are_ready and not (pods and find_skewed_apps(cluster, namespace, pods=pods))

    wait_until(is_rebalanced, 120)
    assert_only_desired_pods(cluster, namespace)


def assert_only_desired_pods(cluster, namespace):
    wait_for_rollouts(cluster.api, namespace)
    for pod in cluster.api.list_objects("Pod", namespace):
        metadata = pod["metadata"]
        assert [(owner["kind"], owner.get("controller")) for owner in metadata["ownerReferences"]] == [
            ("ReplicaSet", True)
        ]
        assert MOVING_LABEL not in metadata["labels"]


def delete_workloads(cluster, namespace):
    for kind in ("HorizontalPodAutoscaler", "Deployment", "StatefulSet", "ReplicaSet"):
        cluster.api.delete(kind, namespace=namespace)

    def delete_pods():
        cluster.api.delete("Pod", namespace=namespace)
        return not cluster.api.list_objects("Pod", namespace)

    wait_until(delete_pods)


def run_kubectl(cluster, *arguments):
    """Run kubectl, and assert that it exits with 0."""
    control_plane = cluster.control_plane
    flags = (f"--kubeconfig={control_plane.kubeconfig}", f"--cache-dir={control_plane.directory}/kubectl")
    return run_command(control_plane.bin_directory / "kubectl", *flags, *arguments)


def set_nodes_unschedulable(cluster, node_names, is_unschedulable):
    for name in node_names:
        cluster.api.patch("Node", name, "", {"spec": {"unschedulable": is_unschedulable}}).require_body()
