"""The leader's CPU and memory for rebalancing 150,000 pods, which `bench/replay.py` serves."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

from bench import clusters, pods, scale
from bench.clusters import BenchmarkCluster
from bench.measure import (
    LatencySample,
    compute_percentile,
    format_ratio,
    print_table,
    read_cpu_seconds,
    read_peak_megabytes,
)
from bench.replay import ClusterShape
from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.meta import Manifest
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.processes import allocate_port, wait_for
from webhook.sandbox.server import WebhookProcess, build_config_map

POD_COUNT = 150_000
_EVENTS_PER_SECOND, _CHURN_DURATION_SECONDS = 100, 20
_FAILOVER_COUNT, _MAX_LOAD_BATCH_COUNT = 3, 300
_QUEUE_LENGTH_METRIC = "podwright_controller_queue_length"
_ORDER_CONFIG = {"upkeep": {"action": "order"}}


# Values are (config, pods, pods per workload, whether a third of the workloads is skewed).
_CASES = {
    "none": ({"upkeep": {"action": "none"}}, 0, 10, False),
    "order, few pods": (_ORDER_CONFIG, POD_COUNT // 100, 10, False),
    "order, workloads of 10": (_ORDER_CONFIG, POD_COUNT, 10, False),
    "order, workloads of 3": (_ORDER_CONFIG, POD_COUNT, 3, False),
    # In observe mode every move is planned, and none is made.
    "move, workloads of 3, a third skewed": (
        {"mode": "observe", "upkeep": {"action": "move", "moveAfter": "1s"}},
        POD_COUNT,
        3,
        True,
    ),
}


def run() -> None:
    with clusters.start_cluster(scale.NODE_COUNT, scale.NAMESPACE_COUNT) as cluster:
        _write_sample_pod(cluster)
        print_table(
            "Resource usage of the leader",
            ("case", "pods", "peak MB", f"CPU at {_EVENTS_PER_SECOND} pod events/s"),
            [(name, *_measure_case(cluster, *case)) for name, case in _CASES.items()],
        )
        with _start_replay(cluster, _ORDER_CONFIG, _build_shape(POD_COUNT, 10)) as (_, server):
            _benchmark_failover(cluster, server)


def _build_shape(pod_count: int, replica_count: int, has_skew: bool = False) -> ClusterShape:
    return ClusterShape(pod_count, replica_count, scale.NODE_COUNT, scale.NAMESPACE_COUNT, has_skew)


def _write_sample_pod(cluster: BenchmarkCluster) -> None:
    """Write sample.json: a 10 kB pod with the fields that the webhook, the scheduler and a kubelet set."""
    api, manifest = cluster.control_plane.api, pods.generate_pods()[0]
    manifest["metadata"]["name"] = "sample"
    with cluster.build_server() as server:
        server.register_webhooks(cluster.control_plane)
        stored_pod = api.create(json.loads(json.dumps(manifest).replace("service-0", "sample")))
    assert APPLIED_ANNOTATION in stored_pod["metadata"]["annotations"]
    timestamps = {"lastProbeTime": None, "lastTransitionTime": "2027-01-01T00:00:00Z"}
    conditions = ("PodReadyToStartContainers", "Initialized", "ContainersReady", "PodScheduled")
    container_statuses = [
        {
            "name": container["name"],
            "image": container["image"],
            "imageID": f"{container['image']}@sha256:{0:064}",
            "containerID": f"containerd://{0:064}",
            "ready": True,
            "restartCount": 0,
            "state": {"running": {"startedAt": timestamps["lastTransitionTime"]}},
            "resources": container["resources"],
        }
        for container in stored_pod["spec"]["containers"]
    ]
    status = {
        "phase": "Running",
        "conditions": [{"type": condition_type, "status": "True", **timestamps} for condition_type in conditions],
        "containerStatuses": container_statuses,
    }
    stored_pod = api.patch("Pod", "sample", pods.NAMESPACE, {"status": status}, "/status").require_body()
    api.delete("Pod", "sample", pods.NAMESPACE)
    (cluster.control_plane.directory / "sample.json").write_text(json.dumps(stored_pod).replace("sample", "APP"))
    print(f"\nA replayed pod has {len(json.dumps(stored_pod, separators=(',', ':'))) / 1000:.1f} kB.")


@contextmanager
def _start_replay(
    cluster: BenchmarkCluster, config: Manifest, shape: ClusterShape
) -> Iterator[tuple[SandboxClient, WebhookProcess]]:
    control_plane, port = cluster.control_plane, allocate_port()
    control_plane.api.apply(build_config_map(clusters.CONFIG | config))
    arguments = control_plane.directory, str(port), str(control_plane.port), json.dumps(shape)
    child = control_plane.start_process("replay", sys.executable, "-m", "bench.replay", *arguments)
    child.wait_until(lambda: clusters.is_listening(port))
    control_plane.api.delete("Lease", "podwright", "podwright")
    kubeconfig = control_plane.write_kubeconfig("replayed", control_plane.token, port)
    try:
        with (
            closing(SandboxClient(port, control_plane.directory / "ca.crt", control_plane.token)) as replay_client,
            WebhookProcess(control_plane.directory, f"--kubeconfig={kubeconfig}") as server,
        ):
            yield replay_client, server
    finally:
        child.kill()


def _wait_until_reconciled(server: WebhookProcess, list_count: int = 1) -> None:
    wait_for("the list of pods", lambda: len(server.read_log("Pod objects")) >= list_count, 600)
    time.sleep(1)
    wait_for("the controllers", lambda: time.sleep(0.5) or not server.fetch_metric(_QUEUE_LENGTH_METRIC), 600)


def _measure_case(
    cluster: BenchmarkCluster, config: Manifest, pod_count: int, replica_count: int, has_skew: bool
) -> tuple[str, str, str]:
    shape, cpu_share = _build_shape(pod_count, replica_count, has_skew), ""
    with _start_replay(cluster, config, shape) as (replay_client, server):
        if pod_count:
            _wait_until_reconciled(server)
            if has_skew:
                move_count = len(range(0, shape.workload_count, 3))
                wait_for("the plans", lambda: time.sleep(2) or len(server.read_log("would move")) == move_count, 600)
            else:
                cpu_share = f"{_measure_churn_cpu_share(replay_client, server):.1%}"
            # Force a relist for the peak: the second list is read while the records of the first are still in memory.
            replay_client.request("POST", "/replay/expire")
            _wait_until_reconciled(server, list_count=2)
        return f"{pod_count:,}", f"{read_peak_megabytes(server.child.process.pid):.0f}", cpu_share


def _measure_churn_cpu_share(replay_client: SandboxClient, server: WebhookProcess) -> float:
    pid = server.child.process.pid
    start_cpu_seconds, start_time = read_cpu_seconds(pid), time.monotonic()
    churn = replay_client.request(
        "POST", "/replay/churn", query={"rate": str(_EVENTS_PER_SECOND), "seconds": str(_CHURN_DURATION_SECONDS)}
    ).body
    cpu_share = (read_cpu_seconds(pid) - start_cpu_seconds) / (time.monotonic() - start_time)
    if not 0.9 * churn["replaced"] <= churn["patches"] <= 1.5 * churn["replaced"]:
        raise SystemExit(f"expected one patch per replaced pod, but got {churn}")
    return cpu_share


class _Failover(NamedTuple):
    election_seconds: float
    list_seconds: float
    reconcile_seconds: float
    idle_p99: float
    list_p99: float
    reconcile_p99: float


def _benchmark_failover(cluster: BenchmarkCluster, leader: WebhookProcess) -> None:
    """Fail over repeatedly, and measure the new leader's review latency while it lists and reconciles."""
    directory, rounds = cluster.control_plane.directory, []
    _wait_until_reconciled(leader)
    with ExitStack() as servers:
        for _ in range(_FAILOVER_COUNT):
            successor = servers.enter_context(
                WebhookProcess(directory, f"--kubeconfig={directory}/replayed.kubeconfig")
            )
            with scale.set_separate_cpu_affinity(successor):
                rounds.append(_measure_failover(cluster, leader, successor))
            scale.require_every_rule(successor)
            leader = successor
    *durations, idle_p99s, list_p99s, reconcile_p99s = zip(*rounds, strict=True)
    header = ("s to lead", "s to list", "s to reconcile", "idle p99 ms", "listing / idle", "reconciling / idle")
    row = (
        *(f"{median(seconds):.1f}" for seconds in durations),
        f"{median(idle_p99s):.2f}",
        *(format_ratio(p99s, idle_p99s) for p99s in (list_p99s, reconcile_p99s)),
    )
    print_table(f"Failover at {POD_COUNT:,} pods, under 500 reviews/s", header, [row])


def _measure_failover(cluster: BenchmarkCluster, leader: WebhookProcess, successor: WebhookProcess) -> _Failover:
    target = clusters.build_load_target(successor, cluster.build_reviews()[: pods.DISTINCT_POD_COUNT])
    send_load = partial(scale.send_load_on_server_cpu, target, rate=500)
    send_load(500)
    idle_p99 = compute_percentile(send_load(2500), 99)
    leader.child.process.terminate()
    start_time, samples = time.time(), list[LatencySample]()
    wait_for("the failover", lambda: successor.read_log("now holds the Lease"))
    election_seconds = time.time() - start_time
    for _ in range(_MAX_LOAD_BATCH_COUNT):
        samples += send_load(1000)
        if "Pod" in scale.read_list_spans(successor) and not successor.fetch_metric(_QUEUE_LENGTH_METRIC):
            break
    else:
        raise SystemExit(f"the controllers were still busy after {len(samples):,} reviews")
    list_start, list_end = scale.read_list_spans(successor)["Pod"]
    return _Failover(
        election_seconds,
        list_end - list_start,
        time.time() - list_end,
        idle_p99,
        compute_percentile((sample for sample in samples if sample.sent_at <= list_end), 99),
        compute_percentile((sample for sample in samples if sample.sent_at > list_end), 99),
    )
