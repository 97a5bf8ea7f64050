"""CPU time per review, compared with OPA, a minimal Go webhook and an empty application on Podwright's stack."""

from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median

from bench import clusters, pods
from bench.measure import (
    compute_percentile,
    format_ratio,
    print_table,
    read_resident_megabytes,
    run_interleaved,
)
from bench.targets import (
    EMPTY_STARLETTE,
    OPA,
    PODWRIGHT,
    BenchmarkTarget,
    require_equal_pods,
    start_empty_apps,
    start_targets,
)
from webhook.api.annotations import APPLIED_ANNOTATION

# By review size: about half a second of load for Podwright. OPA is slower, and gets a quarter of the count.
_REQUEST_COUNTS = {"2.5 kB": 4_000, "8 kB": 4_000, "100 kB": 1_200}
# Sequential reviews use one connection, at a rate that leaves every server idle between two of them.
_SEQUENTIAL_LOAD = {"connections": 1, "rate": 300}
_SEQUENTIAL_REQUEST_COUNT = 200


def run() -> dict[str, dict[str, float]]:
    """Print the comparison, and return the median CPU microseconds by review size and target."""
    medians = {}
    with clusters.start_cluster(review_sizes=pods.POD_SIZES) as cluster, start_targets(cluster) as webhooks:
        empty_apps = start_empty_apps(cluster)
        servers = webhooks | empty_apps
        for size, count in _REQUEST_COUNTS.items():
            bodies = cluster.build_reviews(size)
            require_equal_pods({name: webhook.mutate_pods(bodies) for name, webhook in webhooks.items()})
            counts = dict.fromkeys(servers, count) | {OPA: count // 4}
            medians[size] = _compare_servers("16 connections", servers, bodies, counts)

        counts = dict.fromkeys(servers, _SEQUENTIAL_REQUEST_COUNT)
        _compare_servers("one at a time", servers, cluster.build_reviews(), counts, **_SEQUENTIAL_LOAD)

        # The other webhooks do not merge constraints.
        servers = {PODWRIGHT: webhooks[PODWRIGHT], **empty_apps}
        chart_pods = pods.build_chart_pods(cluster.control_plane.api)
        bodies = [pods.encode_review(pod) for shapes in zip(*chart_pods.values(), strict=True) for pod in shapes]
        annotations = (pod["metadata"]["annotations"] for pod in servers[PODWRIGHT].mutate_pods(bodies))
        if not all("spread: " in pod_annotations[APPLIED_ANNOTATION] for pod_annotations in annotations):
            raise SystemExit("Podwright did not spread every third-party pod")
        counts = dict.fromkeys(servers, _REQUEST_COUNTS[pods.TYPICAL_SIZE])
        _compare_servers("third-party shapes, 16 connections", servers, bodies, counts)
    return medians


def _compare_servers(
    title: str, servers: Mapping[str, BenchmarkTarget], bodies: Sequence[bytes], counts: Mapping[str, int], **load: int
) -> dict[str, float]:
    """Print one table, and return the median CPU microseconds by server. `load` is passed to the load generator."""
    targets = {name: server.build_load_target(bodies) for name, server in servers.items()}
    costs = run_interleaved(
        {name: partial(target.measure_cpu_cost, counts[name], **load) for name, target in targets.items()}
    )
    rows = [
        (
            name,
            f"{median(costs[name]):.0f}",
            "" if name == PODWRIGHT else format_ratio(costs[name], costs[PODWRIGHT]),
            "" if name == EMPTY_STARLETTE else format_ratio(costs[name], costs[EMPTY_STARLETTE]),
            f"{compute_percentile(target.send_requests(counts[name], **load), 99):.1f}",
            f"{read_resident_megabytes(target.pid):.0f}",
        )
        for name, target in targets.items()
    ]
    header = ("server", "CPU µs", "ratio to Podwright", "ratio to empty Starlette", "p99 ms", "resident MB")
    print_table(f"POST /mutate over TLS, {sum(map(len, bodies)) / len(bodies) / 1000:.1f} kB, {title}", header, rows)
    return {name: median(samples) for name, samples in costs.items()}
