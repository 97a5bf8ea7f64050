"""CPU time, memory and latency on a cluster of 5,000 nodes and 10,000 namespaces."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median

from bench import clusters
from bench.clusters import BenchmarkCluster
from bench.measure import (
    LatencySample,
    LoadTarget,
    compute_percentile,
    format_ratio,
    print_table,
    read_resident_megabytes,
    run_interleaved,
)
from webhook.admission.snapshot import STATE_KINDS
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.processes import wait_for
from webhook.sandbox.server import WebhookProcess

NODE_COUNT, NAMESPACE_COUNT = 5_000, 10_000
_EVENTS_PER_SECOND = 100
_LOAD_DURATION_SECONDS = 5
# Values are (connections, reviews per second). A rate of 0 is unthrottled.
_LOAD_PROFILES = {"16 connections, unthrottled": (16, 0), "500 reviews/s": (16, 500)}


def run() -> None:
    with clusters.start_cluster(10, 10) as small, clusters.start_cluster(NODE_COUNT, NAMESPACE_COUNT) as large:
        clusters_by_name = {
            "10 nodes, 10 namespaces": small,
            f"{NODE_COUNT:,} nodes, {NAMESPACE_COUNT:,} namespaces": large,
        }
        startup_seconds = run_interleaved(
            {name: partial(_measure_startup_seconds, cluster) for name, cluster in clusters_by_name.items()}, rounds=3
        )
        with small.build_server() as small_server, large.build_server() as large_server:
            targets = {
                name: clusters.build_load_target(server, cluster.build_reviews())
                for (name, cluster), server in zip(clusters_by_name.items(), (small_server, large_server), strict=True)
            }
            costs = run_interleaved(
                {name: partial(target.measure_cpu_cost, NAMESPACE_COUNT) for name, target in targets.items()}
            )
            baseline = next(iter(costs.values()))
            rows = [
                (
                    name,
                    f"{median(costs[name]):.0f}",
                    format_ratio(costs[name], baseline) if costs[name] is not baseline else "",
                    f"{read_resident_megabytes(target.pid):.0f}",
                    f"{median(startup_seconds[name]):.1f}",
                )
                for name, target in targets.items()
            ]
            print_table("By cluster size", ("cluster", "CPU µs", "ratio to small", "resident MB", "s to ready"), rows)
            _benchmark_under_churn(large, large_server)


def _measure_startup_seconds(cluster: BenchmarkCluster) -> float:
    start_time = time.perf_counter()
    with cluster.build_server():
        return time.perf_counter() - start_time


def _benchmark_under_churn(cluster: BenchmarkCluster, server: WebhookProcess) -> None:
    target, rows = clusters.build_load_target(server, cluster.build_reviews()), []
    for name, (connections, rate) in _LOAD_PROFILES.items():
        send_load = partial(
            send_load_on_server_cpu, target, (rate or 5000) * _LOAD_DURATION_SECONDS, connections=connections, rate=rate
        )

        def send_load_with_churn(send_load=send_load) -> list[LatencySample]:
            with _generate_node_churn(cluster.control_plane.api):
                return send_load()

        trials = {
            "idle": send_load,
            "churn": send_load_with_churn,
            "relist": partial(_measure_during_relist, cluster, server, send_load),
        }
        with set_separate_cpu_affinity(server):
            p99 = run_interleaved(
                {key: lambda trial=trial: compute_percentile(trial(), 99) for key, trial in trials.items()}, rounds=3
            )
        rows.append(
            (
                name,
                f"{median(p99['idle']):.2f}",
                *(format_ratio(p99[key], p99["idle"]) for key in ("churn", "relist")),
            )
        )
    require_every_rule(server)
    header = ("load", "idle p99 ms", f"{_EVENTS_PER_SECOND} node events/s, ratio to idle", "relist, ratio to idle")
    print_table(
        f"Latency while the large cluster changes; {read_resident_megabytes(target.pid):.0f} MB after", header, rows
    )


def require_every_rule(server: WebhookProcess) -> None:
    """Exit unless the priority, limits and spread rules each mutated every pod that `server` reviewed."""
    review_count = server.fetch_metric("podwright_reviews_total", endpoint="mutate")
    for rule in ("priority", "limits", "spread"):
        if (
            changed_count := server.fetch_metric("podwright_decisions_total", rule=rule, outcome="changed")
        ) != review_count:
            raise SystemExit(f"the {rule} rule changed only {changed_count:.0f} of {review_count:.0f} pods")


@contextmanager
def set_separate_cpu_affinity(server: WebhookProcess) -> Iterator[None]:
    """Pin the control plane to one CPU and `server` to another, to approximate separate machines."""
    all_cpus = os.sched_getaffinity(0)
    pids = [os.getpid(), *map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())]
    for pid in pids:
        _set_cpu_affinity(pid, {max(all_cpus) if pid == server.child.process.pid else min(all_cpus)})
    try:
        yield
    finally:
        for pid in pids:
            _set_cpu_affinity(pid, all_cpus)


def _set_cpu_affinity(pid: int, cpus: set[int]) -> None:
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        os.sched_setaffinity(int(thread.name), cpus)


def send_load_on_server_cpu(target: LoadTarget, count: int, **load_options: int) -> list[LatencySample]:
    """Run the load generator on the server's CPU. A child process inherits the affinity of the calling thread."""
    original_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(target.pid))
    try:
        return target.send_requests(count, **load_options)
    finally:
        os.sched_setaffinity(0, original_cpus)


@contextmanager
def _generate_node_churn(api: SandboxClient) -> Iterator[None]:
    """Update node labels in the background. A label change costs the node index more than a heartbeat does."""
    stop_event, start_time, event_count = threading.Event(), time.monotonic(), 0

    def relabel_nodes() -> None:
        nonlocal event_count
        while event_count < 600 * _EVENTS_PER_SECOND and not stop_event.wait(
            start_time + event_count / _EVENTS_PER_SECOND - time.monotonic()
        ):
            labels = {"example.com/epoch": str(time.time_ns() // 10**9)}
            api.patch(
                "Node", clusters.format_node_name(event_count * 7 % NODE_COUNT), "", {"metadata": {"labels": labels}}
            ).require_body()
            event_count += 1

    thread = threading.Thread(target=relabel_nodes)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    if (actual_rate := event_count / (time.monotonic() - start_time)) < 0.9 * _EVENTS_PER_SECOND:
        raise SystemExit(f"the API server accepted {actual_rate:.0f} node events/s; the target is {_EVENTS_PER_SECOND}")


def _measure_during_relist(
    cluster: BenchmarkCluster, server: WebhookProcess, send_load: partial[list[LatencySample]]
) -> list[LatencySample]:
    """Return the samples sent during a relist, forced by an API server restart that expires the watches (410)."""
    server.child.process.send_signal(signal.SIGSTOP)
    cluster.control_plane.create_namespace(f"newer-than-any-watch-{time.time_ns()}")
    cluster.control_plane.api_server.kill()
    cluster.control_plane.start_api_server()
    restart_time, samples = time.time(), []
    server.child.process.send_signal(signal.SIGCONT)

    def find_relist_spans() -> list[tuple[float, float]]:
        samples.extend(send_load())
        spans = read_list_spans(server, restart_time)
        return (
            [spans[kind] for kind in ("Node", "Namespace", "LimitRange")] if spans.keys() >= STATE_KINDS.keys() else []
        )

    spans = wait_for("the relist", find_relist_spans, 120)
    return [sample for sample in samples if any(start <= sample.sent_at <= end for start, end in spans)]


def read_list_spans(server: WebhookProcess, min_end_time: float = 0) -> dict[str, tuple[float, float]]:
    """Return the start and end time of the last list of each kind that ended after `min_end_time`."""
    return {
        line["msg"].split()[2]: (end - float(line["msg"].split()[-2]), end)
        for line in server.read_log(substring='"listed ')
        if (end := datetime.fromisoformat(line["time"]).astimezone(UTC).timestamp()) > min_end_time
    }
