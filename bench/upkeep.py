"""The CPU time of the leader's steps for one workload, of an evacuation, and of overrides with a `podSelector`."""

import asyncio
import random
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import median

from prometheus_client import CollectorRegistry

from bench.measure import format_ratio, print_table, run_interleaved
from bench.simulated_cluster import RUNNING_STATUS, SimulatedClusterClient
from tests.support.admission import NAMESPACE, build_resolver
from tests.support.fake_clock import use_fake_clock
from tests.support.placement import build_affinity, build_feasibility, build_node_index, build_workload_on_nodes
from webhook.api.annotations import TEMPLATE_HASH_LABEL
from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.cluster.cache import SnapshotCache
from webhook.cluster.informer_factory import InformerFactory
from webhook.cluster.transforms import decode_and_transform
from webhook.controllers.base import ControllerContext
from webhook.controllers.manager import ControllerManager
from webhook.controllers.metrics import ControllerMetrics
from webhook.controllers.upkeep.move import MoveController
from webhook.install.names import WEBHOOK_CONFIGURATION_NAMES
from webhook.placement.deletion_costs import plan_cost_updates
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import MoveCause
from webhook.placement.moves import plan_move
from webhook.placement.risk import find_risk
from webhook.reports.topology.evacuation import list_evacuating_pods
from webhook.reports.topology.rebalance_plan import build_rebalance_plan
from webhook.sandbox import builders

_REPLICA_COUNTS, _EVACUATED_POD_COUNTS, _OVERRIDE_COUNTS = (500, 5000), (500, 5000), (50, 500)
_EVACUATE_TAINT = {"key": "podwright.dev/evacuate", "effect": "NoSchedule"}
_MOVE_CONFIG = {"upkeep": {"action": "move"}}
# Takes an input size, and returns a function that measures CPU seconds for it.
TrialBuilder = Callable[[int], Callable[[], float]]


def run() -> None:
    _benchmark_workload_steps()
    _benchmark_evacuation()
    _benchmark_overrides()


def _print_growth(title: str, sizes: tuple[int, int], builders_by_name: dict[str, TrialBuilder], rounds: int) -> None:
    rows = []
    for name, build_trial in builders_by_name.items():
        small, large = run_interleaved({str(size): build_trial(size) for size in sizes}, rounds).values()
        rows.append((name, f"{1000 * median(small):.4g}", f"{1000 * median(large):.4g}", format_ratio(large, small)))
    print_table(title, ("step", *(f"CPU ms, {size:,}" for size in sizes), "growth"), rows)


def _time_calls(function: Callable[[], object], call_count: int = 1) -> float:
    return timeit.timeit(function, timer=time.process_time, number=call_count) / call_count


def _benchmark_workload_steps() -> None:
    policy = build_resolver(**_MOVE_CONFIG).cluster_policy
    # Each returns a true value if it found the expected result.
    steps: dict[str, Callable[[Feasibility], object]] = {
        "skew": lambda feasibility: feasibility.is_skewed,
        "risk": lambda feasibility: find_risk(feasibility) is None,
        "deletion costs": plan_cost_updates,
        "the next move": lambda feasibility: plan_move(feasibility, MoveCause.SKEW, None),
        "`topology`: 50 moves": lambda feasibility: len(build_rebalance_plan(feasibility, policy, None).moves) == 50,
    }
    evacuation_steps: dict[str, Callable[[Feasibility], object]] = {
        "evacuation: the next move": lambda feasibility: plan_move(feasibility, MoveCause.EVACUATION, None),
        "`topology`: evacuating pods": lambda feasibility: list_evacuating_pods(feasibility, policy, None, []),
    }

    def build_trial(name: str, replica_count: int) -> Callable[[], float]:
        step = (steps | evacuation_steps)[name]
        feasibility = _build_skewed_workload(replica_count, is_evacuated=name in evacuation_steps)
        if not step(replace(feasibility)):
            raise SystemExit(f"the step {name!r} returned an unexpected result")
        # `replace` discards the cached properties.
        return partial(_time_calls, lambda: step(replace(feasibility)))

    title = "One skewed workload with a required hostname anti-affinity, by replicas"
    _print_growth(title, _REPLICA_COUNTS, {name: partial(build_trial, name) for name in steps | evacuation_steps}, 3)


def _build_skewed_workload(replica_count: int, *, is_evacuated: bool) -> Feasibility:
    """Return a workload at 60/20/20% in three zones of ten racks, with 1.8 nodes per replica."""
    rng, zone_size = random.Random(1), replica_count * 6 // 10
    zones = [[f"{zone}{host % 10}-{host}" for host in range(zone_size)] for zone in "abc"]
    overrides = {name: {"spec": {"taints": [_EVACUATE_TAINT]}} for name in zones[0] if is_evacuated}
    workload = build_workload_on_nodes(
        *zones[0],
        *(name for names in zones[1:] for name in rng.sample(names, replica_count // 5)),
        **build_affinity("podAntiAffinity", HOSTNAME_LABEL, app="web"),
    )
    nodes = build_node_index(*(name for names in zones for name in names), **overrides)
    max_skews = {ZONE_LABEL: 1, builders.RACK_LABEL: 1}
    return build_feasibility(workload, nodes, max_skews, evacuate_taints=frozenset([_EVACUATE_TAINT["key"]]))


def _benchmark_evacuation() -> None:
    def build_trial(pod_count: int) -> Callable[[], float]:
        return partial(_time_calls, partial(_evacuate_zone, pod_count))

    title = "The move controller and a simulated API server, from the first list to the last move, by evacuated pods"
    _print_growth(title, _EVACUATED_POD_COUNTS, {"an evacuation": build_trial}, 1)


@use_fake_clock
async def _evacuate_zone(pod_count: int) -> None:
    client, registry = SimulatedClusterClient(_generate_evacuated_cluster(pod_count)), CollectorRegistry()
    informers, resolver = InformerFactory(client), build_resolver(**_MOVE_CONFIG)
    cache, metrics = SnapshotCache(client, informers), ControllerMetrics(registry)
    for node in await client.list_items("Node"):
        cache.snapshot.put_object(decode_and_transform("Node", node)[1])
    context = ControllerContext(client, informers, cache, metrics, None, resolver, True, is_synced=True, is_leader=True)
    manager_task = asyncio.create_task(ControllerManager(context, [MoveController]).run())
    # The fake clock fails the run after an hour of virtual time.
    while registry.get_sample_value("podwright_moves_total", {"outcome": "done"}) < pod_count:  # noqa: ASYNC110
        await asyncio.sleep(1)
    manager_task.cancel()


def _generate_evacuated_cluster(pod_count: int) -> Iterator[Manifest]:
    """Yield Deployments of 6 replicas in three zones, of which one is evacuated and has `pod_count` pods."""
    node_count = pod_count // 10 * 3
    for kind, name in WEBHOOK_CONFIGURATION_NAMES.items():
        yield builders.build_manifest(kind, name)
    for index in range(node_count):
        taints = [] if index % 3 else [_EVACUATE_TAINT]
        yield builders.build_node(f"node-{index}", {ZONE_LABEL: "abc"[index % 3]}, cpu="16", taints=taints)
    container = builders.build_container(requests={"cpu": "100m", "memory": "128Mi"})
    pod_spec = {"containers": [container], "priority": 0, "preemptionPolicy": "PreemptLowerPriority"}
    for index in range(pod_count // 2):
        name, labels = f"app-{index}", {TEMPLATE_HASH_LABEL: "1"}
        manifest = builders.build_workload(
            "Deployment", name, f"team-{index // 5}", replicas=6, labels=labels, **pod_spec
        )
        yield (deployment := manifest | {"metadata": manifest["metadata"] | {"uid": name}})
        metadata = _build_owned_metadata(deployment, f"{name}-1")
        yield (replica_set := deployment | build_type_meta("ReplicaSet") | {"metadata": metadata})
        for replica_index in range(6):
            spec = pod_spec | {"nodeName": f"node-{(6 * index + replica_index) % node_count}"}
            metadata = _build_owned_metadata(replica_set, f"{name}-1-x{replica_index}")
            yield build_type_meta("Pod") | {"metadata": metadata, "spec": spec, "status": RUNNING_STATUS}


def _build_owned_metadata(owner: Manifest, name: str) -> Manifest:
    reference = build_type_meta(owner["kind"]) | {"name": owner["metadata"]["name"], "controller": True}
    labels = owner["spec"]["template"]["metadata"]["labels"]
    return owner["metadata"] | {"name": name, "uid": name, "labels": labels, "ownerReferences": [reference]}


def _benchmark_overrides() -> None:
    def build_config(override_count: int) -> Manifest:
        selectors = ({"matchLabels": {"app": f"app-{index}"}} for index in range(override_count))
        return {"overrides": [{"podSelector": selector, "priority": {"default": "high"}} for selector in selectors]}

    def build_load_trial(override_count: int) -> Callable[[], float]:
        return partial(_time_calls, partial(build_resolver, **build_config(override_count)))

    def build_lookup_trial(override_count: int, *, has_new_namespace: bool) -> Callable[[], float]:
        resolver, serials = build_resolver(**build_config(override_count)), count()

        def resolve_policy() -> None:
            serial = next(serials)
            namespace = f"team-{serial}" if has_new_namespace else NAMESPACE
            labels = {"app": f"app-{serial % override_count}", TEMPLATE_HASH_LABEL: str(serial)}
            assert resolver.get_pod_policy(namespace, {}, labels).default_class == "high"

        return partial(_time_calls, resolve_policy, 500)

    builders_by_name = {
        "loading the config": build_load_trial,
        "a pod's policy": partial(build_lookup_trial, has_new_namespace=False),
        "the same, first in its namespace": partial(build_lookup_trial, has_new_namespace=True),
    }
    _print_growth("By overrides with a podSelector", _OVERRIDE_COUNTS, builders_by_name, 3)
