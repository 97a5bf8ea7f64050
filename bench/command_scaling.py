"""Measures how the CPU time of `init`, `topology`, `audit` and `explain` scales, with the cluster in memory."""

import asyncio
import gc
import resource
import subprocess
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from statistics import median
from typing import Any, cast

from bench.measure import format_ratio, print_table, run_interleaved
from tests.support.in_memory_client import InMemoryApiClient
from webhook.api.kinds import build_type_meta
from webhook.api.meta import Manifest, ObjectRef
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.cluster.client import ApiClient
from webhook.documents.config import parse_config
from webhook.output.html.page import render_audit_page
from webhook.output.text.explain import render_explanation
from webhook.output.text.topology import render_topology_report
from webhook.reports.audit.report import audit_workloads
from webhook.reports.explain.report import fetch_explanation
from webhook.reports.init.report import generate_initial_config
from webhook.reports.live.reader import ClusterReader
from webhook.reports.topology.report import fetch_topology_report
from webhook.sandbox import builders
from webhook.sandbox.server import PODWRIGHT_COMMAND, build_config_map

WORKLOAD_COUNTS, OPERATOR_COUNT, SKEWED_WORKLOAD_STRIDE = (2000, 20_000), 10, 10
EXPLAIN_WORKLOAD_COUNTS = (200, 20_000)
_CONFIG = {"spread": {"levels": [{"topologyKey": ZONE_LABEL}, {"topologyKey": builders.RACK_LABEL}]}}


def run() -> None:
    clients, rows = {count: _create_client(count, count) for count in WORKLOAD_COUNTS}, []
    for name, command in {"init": _run_init, "topology": _run_topology, "audit -o html": _run_html_audit}.items():
        trials = {
            str(count): partial(_measure_cpu_seconds, command, clients[count], count) for count in WORKLOAD_COUNTS
        }
        small_seconds, large_seconds = run_interleaved(trials, rounds=2).values()
        rows.append(
            [
                name,
                f"{median(small_seconds):.2f}",
                f"{median(large_seconds):.2f}",
                format_ratio(large_seconds, small_seconds),
            ]
        )
    header = ["command", *(f"CPU s, {count:,}" for count in WORKLOAD_COUNTS), "growth"]
    print_table(
        f"Workloads of 2 pods: a fifth are an operator's, and one in {SKEWED_WORKLOAD_STRIDE} is skewed", header, rows
    )
    measure_explain()


def measure_explain() -> None:
    """Explain a skewed Deployment. Its cost depends on the nodes, and the start of the process adds a constant."""
    small_count, large_count = EXPLAIN_WORKLOAD_COUNTS
    clients = {
        "large": _create_client(large_count, large_count),
        "the same nodes": _create_client(small_count, large_count),
        "proportional nodes": _create_client(small_count, small_count),
    }
    trials = {name: partial(_measure_cpu_seconds, _run_explain, client, 0) for name, client in clients.items()}
    seconds = run_interleaved(trials | {"start": _measure_start_seconds})
    large_seconds, start_seconds, rows = seconds.pop("large"), seconds.pop("start"), []
    for name, small_seconds in seconds.items():
        for suffix, offset in (("", 0), (", with the start of the process", median(start_seconds))):
            small, large = ([offset + value for value in values] for values in (small_seconds, large_seconds))
            rows.append([name + suffix, f"{median(small):.4f}", f"{median(large):.4f}", format_ratio(large, small)])
    header = ["clusters with", *(f"CPU s, {count:,}" for count in EXPLAIN_WORKLOAD_COUNTS), "growth"]
    print_table("`explain` for one skewed Deployment", header, rows)


def _measure_start_seconds() -> float:
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*PODWRIGHT_COMMAND, "explain", "--help"], check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds


def _create_client(workload_count: int, workload_capacity: int) -> InMemoryApiClient:
    """Return a cluster with `workload_count` workloads, and the nodes for `workload_capacity`."""
    node_count = workload_capacity // 60 * 3
    return InMemoryApiClient([build_config_map(_CONFIG), *_generate_manifests(workload_count, node_count)])


def _measure_cpu_seconds(
    command: Callable[[ClusterReader, int], Coroutine[Any, Any, bool]], client: InMemoryApiClient, workload_count: int
) -> float:
    gc.collect()
    gc.disable()  # The commands disable it too.
    start_time = time.process_time()
    is_complete = asyncio.run(command(ClusterReader(cast(ApiClient, client), None), workload_count))
    seconds = time.process_time() - start_time
    gc.enable()
    if not is_complete:
        raise SystemExit(f"{command.__name__} did not report the expected workloads")
    return seconds


async def _run_init(reader: ClusterReader, workload_count: int) -> bool:
    text = await generate_initial_config(reader, "podwright")
    return len(parse_config(text).spread.owners) == OPERATOR_COUNT and f"{workload_count:,} workloads" in text


async def _run_topology(reader: ClusterReader, workload_count: int) -> bool:
    report = await fetch_topology_report(reader, "podwright")
    text = "".join(line for block in render_topology_report(report) for line in block)
    return f"{workload_count:,} replicated workloads: {workload_count // SKEWED_WORKLOAD_STRIDE:,} skewed" in text


async def _run_html_audit(reader: ClusterReader, workload_count: int) -> bool:
    page = render_audit_page(await audit_workloads(reader, "podwright", include_outages=True))
    return page.count(">skewed<") == workload_count // SKEWED_WORKLOAD_STRIDE


async def _run_explain(reader: ClusterReader, _workload_count: int) -> bool:
    ref = ObjectRef("Deployment", "team-1", "app-1")
    explanation = await fetch_explanation(ClusterReader(reader.client, [ref.namespace]), ref, "podwright")
    return "it is skewed" in "".join(line for block in render_explanation(explanation) for line in block)


def _generate_manifests(workload_count: int, node_count: int) -> Iterator[Manifest]:
    """Yield a cluster in which the numbers of racks and namespaces are proportional to `node_count`."""
    for index in range(node_count):
        yield builders.build_node(
            f"node-{index}", {ZONE_LABEL: "abc"[index % 3], builders.RACK_LABEL: f"{'abc'[index % 3]}{index // 60}"}
        )
        yield builders.build_manifest("Namespace", f"team-{index}")
    for index in range(workload_count):
        name, namespace = f"app-{index}", f"team-{index % node_count}"
        replica_set = builders.build_workload(
            "ReplicaSet", name, namespace, replicas=2, priorityClassName=f"class-{index % 7}"
        )
        replica_set["metadata"]["labels"] = {"app": name}
        if index % 5:
            deployment = _add_server_metadata(replica_set | build_type_meta("Deployment"), f"deployment-{index}")
            yield deployment
            yield (replica_set := _add_server_metadata(replica_set, f"revision-{index}", deployment))
        else:
            replica_set = _add_server_metadata(replica_set, f"custom-{index}")
        owner = (
            replica_set
            if index % 5
            else replica_set | {"apiVersion": "example.com/v1", "kind": f"Kind{index // 5 % OPERATOR_COUNT}"}
        )
        # Nodes whose indexes differ by 3 are in the same zone.
        node_stride = 3 if index % SKEWED_WORKLOAD_STRIDE == 1 else 1
        for replica_index in range(2):
            pod = build_pod_from_manifest(replica_set, namespace)
            pod["metadata"]["name"] = f"{name}-{replica_index}"
            pod["spec"]["nodeName"] = f"node-{(index + node_stride * replica_index) % node_count}"
            pod["status"] = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            yield _add_server_metadata(pod, f"pod-{index}-{replica_index}", owner)


def _add_server_metadata(manifest: Manifest, uid: str, owner: Manifest | None = None) -> Manifest:
    metadata = manifest["metadata"] | {"uid": uid, "creationTimestamp": "2027-01-01T00:00:00Z"}
    if owner:
        reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
        metadata["ownerReferences"] = [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]
    return manifest | {"metadata": metadata}
