"""Wall-clock and CPU time of each command, measured for the whole process."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

from bench.clusters import PEER_DATA
from bench.measure import BENCH_DIRECTORY, print_table, run_interleaved
from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.kinds import build_api_path, build_type_meta
from webhook.api.meta import Manifest
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.files import read_manifests
from webhook.documents.parser import Document
from webhook.documents.serializer import dump_yaml
from webhook.policy.config import DEFAULT_NAMESPACE
from webhook.sandbox import binaries, builders
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.server import PODWRIGHT_COMMAND, WebhookProcess, build_config_map

KYVERNO_POLICY_FILE = BENCH_DIRECTORY / "peers" / "kyverno.yaml"
CONFIG = {"kind": "Config", "priority": {"default": "business-high"}}
BUSINESS_HIGH_CLASS = builders.build_priority_class("business-high", 100_000)
LIMIT_RANGE_ITEM = PEER_DATA["limitRanges"]["shop"]
# The cluster is scaled by team count. Each team adds a namespace, workloads and nodes.
TEAM_COUNTS, WORKLOADS_PER_TEAM, NODES_PER_TEAM, REPLICA_COUNT = (1, 10), 200, 6, 2
SKEWED_WORKLOAD_STRIDE = 10
READY_STATUS_PATCH = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}

CommandLine = Sequence[str | Path]
K = TypeVar("K")


class CommandTiming(NamedTuple):
    """The duration of one command. `cpu_seconds` excludes the servers that the command calls."""

    wall_seconds: float
    cpu_seconds: float


def run() -> None:
    with tempfile.TemporaryDirectory(prefix="podwright-bench-") as directory:
        compare_with_kyverno(Path(directory))
        benchmark_offline_commands(Path(directory))
        benchmark_cluster_commands(Path(directory))


def compare_with_kyverno(directory: Path) -> None:
    kyverno = binaries.ensure_conda_environment("kyverno", "kyverno-cli") / "kyverno"
    version = _capture_output([kyverno, "version"]).split()[1]
    rows = []
    for pod_count in (1, 1000):
        pods_file = _write_manifests(
            directory / f"pods-{pod_count}.yaml", [_build_pod(index) for index in range(pod_count)]
        )
        check_command = _build_check_command(directory, pods_file)
        kyverno_command = [kyverno, "apply", KYVERNO_POLICY_FILE, "--resource", pods_file]
        _require_equal_pods(check_command, kyverno_command, pod_count, directory)
        # Kyverno prints each changed pod as YAML, so `-o yaml` is the closest match.
        commands = {
            f"Kyverno CLI {version}": kyverno_command,
            "check": check_command,
            "check -o json": [*check_command, "-o", "json"],
            "check -o yaml": [*check_command, "-o", "yaml"],
        }
        timings = _time_commands(commands)
        kyverno_timing = next(iter(timings.values()))
        rows += [
            [f"{pod_count:,}", name, *_format_seconds(timing), *_format_ratios(kyverno_timing, timing)]
            for name, timing in timings.items()
        ]
    print_table(
        "The same pods, with identical results",
        ["pods", "command", "wall s", "CPU s", "speedup, wall", "speedup, CPU"],
        rows,
    )


def benchmark_offline_commands(directory: Path) -> None:
    def prepare_check(count: int) -> CommandLine:
        return _build_check_command(
            directory, _write_manifests(directory / f"pods-{count}.yaml", [_build_pod(index) for index in range(count)])
        )

    def prepare_limits(count: int) -> CommandLine:
        limit_ranges = [
            builders.build_limit_range("sizes", f"team-{index}", **LIMIT_RANGE_ITEM) for index in range(count)
        ]
        return [*PODWRIGHT_COMMAND, "limits", "-f", _write_manifests(directory / f"ranges-{count}.yaml", limit_ranges)]

    def prepare_static(count: int) -> CommandLine:
        (manifest_directory := directory / f"static-{count}").mkdir()
        priority_fields = {"priorityClassName": "system-node-critical", "priority": 2_000_001_000}
        for index in range(count):
            _write_manifests(
                manifest_directory / f"{index}.yaml",
                [builders.build_pod(f"pod-{index}", "kube-system", *_build_containers(index), **priority_fields)],
            )
        return [*PODWRIGHT_COMMAND, "static", manifest_directory]

    def prepare_manifests(count: int) -> CommandLine:
        overrides = [
            {"namespaces": [f"team-{index}"], "priority": {"default": f"class-{index}"}} for index in range(count)
        ]
        config = _write_manifests(directory / f"config-{count}.yaml", [CONFIG | {"overrides": overrides}])
        return [*PODWRIGHT_COMMAND, "manifests", "--config", config]

    def prepare_certs(count: int) -> CommandLine:
        return [
            *PODWRIGHT_COMMAND,
            "certs",
            directory / "certs",
            "--force",
            *(f"--san=host-{index}.example.com" for index in range(count)),
        ]

    jobs = (
        ("check: pods", prepare_check, (1, 1000, 10_000)),
        ("limits -f: namespaces", prepare_limits, (1, 500, 5000)),
        ("static: files", prepare_static, (1, 100, 1000)),
        ("manifests: overrides", prepare_manifests, (1, 50, 500)),
        ("certs: names", prepare_certs, (1, 100, 1000)),
    )
    _print_scaling_table(
        "Without a cluster",
        {
            name: _time_commands({size: prepare_command(size) for size in sizes})
            for name, prepare_command, sizes in jobs
        },
    )
    timings = _time_commands(
        {"python -c pass": [sys.executable, "-c", "pass"], "--help": [*PODWRIGHT_COMMAND, "--help"]}
    )
    print_table(
        "Startup time",
        ["command", "wall s", "CPU s"],
        [[name, *_format_seconds(timing)] for name, timing in timings.items()],
    )


def benchmark_cluster_commands(directory: Path, team_counts: Sequence[int] = TEAM_COUNTS) -> None:
    timings: dict[str, dict[int, CommandTiming]] = {"topology": {}, "audit": {}, "audit -o html": {}}
    with ControlPlane(controllers=False) as control_plane:
        kubeconfig = f"--kubeconfig={control_plane.kubeconfig}"
        commands = {name: [*PODWRIGHT_COMMAND, *name.split(), "-A", kubeconfig] for name in timings}
        control_plane.create_namespace(DEFAULT_NAMESPACE)
        control_plane.api.apply(build_config_map({}))
        with WebhookProcess(directory, kubeconfig) as server:
            server.register_webhooks(control_plane)
            for previous_count, team_count in pairwise((0, *team_counts)):
                _populate_cluster(control_plane, range(previous_count, team_count))
                workload_count = team_count * WORKLOADS_PER_TEAM
                _require_expected_skew([*commands["audit"], "-o", "json"], workload_count)
                for name, timing in _time_commands(commands, rounds=1).items():
                    timings[name][workload_count] = timing
    title = (
        f"On a local API server with the webhook; Deployments of {REPLICA_COUNT} pods, "
        f"one in {SKEWED_WORKLOAD_STRIDE} skewed"
    )
    _print_scaling_table(title, {f"{name}: workloads": timings_by_size for name, timings_by_size in timings.items()})


def _require_expected_skew(audit_command: CommandLine, workload_count: int) -> None:
    results = json.loads(_capture_output(audit_command))["results"]
    mutated_count = sum(APPLIED_ANNOTATION in result["pod"]["metadata"]["annotations"] for result in results)
    findings = Counter(finding["id"] for result in results for finding in result["findings"])
    expected_findings = dict.fromkeys(
        ("availability/at-risk", "spread/skewed"), workload_count // SKEWED_WORKLOAD_STRIDE
    )
    if mutated_count != workload_count or findings != expected_findings:
        raise SystemExit(
            f"the audit reported {mutated_count} of {workload_count} workloads as mutated, with findings {findings}"
        )


def _build_containers(index: int) -> list[Manifest]:
    """Build realistic containers that differ for each `index`, so that caching cannot skip the measured work."""
    app = builders.build_container(
        "app",
        requests={"cpu": f"{50 + index % 400}m", "memory": f"{64 + index % 190}Mi"},
        limits={"memory": f"{256 + index % 701}Mi"},
        image=f"registry.example.com/shop/app-{index}:1.{index % 50}",
        env=[{"name": f"SETTING_{key}", "value": f"https://service-{index}-{key}.shop.svc:8443"} for key in range(5)],
        ports=[{"name": "http", "containerPort": 8080}],
        readinessProbe={"httpGet": {"path": "/readyz", "port": "http"}, "periodSeconds": 10},
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    )
    return [app, builders.build_container("proxy", args=[f"--upstream=app-{index}"])]


def _build_pod(index: int) -> Manifest:
    revision = f"r{index:08x}"
    labels = {"app.kubernetes.io/name": f"app-{index}", "pod-template-hash": revision}
    pod = builders.build_pod(f"app-{index}-{revision}-x", "shop", *_build_containers(index), labels=labels)
    owner = {"name": f"app-{index}-{revision}", "uid": f"00000000-0000-0000-0000-{index:012}", "controller": True}
    pod["metadata"]["ownerReferences"] = [build_type_meta("ReplicaSet") | owner]
    return pod


def _build_check_command(directory: Path, pods_file: Path) -> CommandLine:
    state = _write_manifests(
        directory / "state.yaml",
        [CONFIG, BUSINESS_HIGH_CLASS, builders.build_limit_range("sizes", "shop", **LIMIT_RANGE_ITEM)],
    )
    return [*PODWRIGHT_COMMAND, "check", pods_file, state]


def _require_equal_pods(
    check_command: CommandLine, kyverno_command: CommandLine, pod_count: int, directory: Path
) -> None:
    output_directory = directory / f"kyverno-{pod_count}"
    _capture_output([*kyverno_command, "--output", output_directory])
    kyverno_specs = {
        document.value["metadata"]["name"]: document.value["spec"]
        for document in read_manifests([str(output_directory)])
        if isinstance(document, Document)
    }
    results = json.loads(_capture_output([*check_command, "-o", "json"]))["results"]
    if not len(results) == len(kyverno_specs) == pod_count:
        raise SystemExit(
            f"expected {pod_count} pods, but check returned {len(results)} and Kyverno {len(kyverno_specs)}"
        )
    for result in results:
        if (spec := result["pod"]["spec"]) != (kyverno_spec := kyverno_specs[result["name"]]):
            raise SystemExit(f"check and Kyverno differ:\n{dump_yaml([spec, kyverno_spec])}")


def _populate_cluster(control_plane: ControlPlane, teams: range) -> None:
    """Create scheduled, ready pods directly, so that no controller, scheduler or kubelet uses CPU during the run."""
    for team in teams:
        control_plane.api.create(
            builders.build_limit_range("sizes", control_plane.create_namespace(f"team-{team}"), **LIMIT_RANGE_ITEM)
        )
        for index in range(NODES_PER_TEAM):
            control_plane.api.create(
                builders.build_node(f"node-{team}-{index}", {ZONE_LABEL: "abc"[index % 3]}, cpu="48", memory="192Gi")
            )
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                partial(_deploy_workload, control_plane.api),
                range(teams.start * WORKLOADS_PER_TEAM, teams.stop * WORKLOADS_PER_TEAM),
            )
        )


def _deploy_workload(api: SandboxClient, index: int) -> None:
    def set_owner(owner: Manifest, manifest: Manifest) -> Manifest:
        reference = {key: owner["metadata"][key] for key in ("name", "uid")} | build_type_meta(owner["kind"])
        manifest["metadata"]["ownerReferences"] = [reference | {"controller": True}]
        return manifest

    team = index // WORKLOADS_PER_TEAM
    name, namespace = f"app-{index}", f"team-{team}"
    # Nodes whose indexes differ by 3 are in the same zone.
    step = 1 if index % SKEWED_WORKLOAD_STRIDE else 3
    deployment = api.create(
        builders.build_workload("Deployment", name, namespace, *_build_containers(index), replicas=REPLICA_COUNT)
    )
    replica_set = builders.build_workload(
        "ReplicaSet", name, namespace, *_build_containers(index), replicas=REPLICA_COUNT
    )
    replica_set = api.create(set_owner(deployment, replica_set))
    for replica_index in range(REPLICA_COUNT):
        pod_name = api.create(build_pod_from_manifest(replica_set, namespace))["metadata"]["name"]
        target = {"kind": "Node", "name": f"node-{team}-{(index + step * replica_index) % NODES_PER_TEAM}"}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod_name}, "target": target}
        api.request("POST", f"{build_api_path('Pod', namespace, pod_name)}/binding", binding).require_body()
        api.patch("Pod", pod_name, namespace, READY_STATUS_PATCH, "/status").require_body()


def _print_scaling_table(title: str, jobs: Mapping[str, Mapping[int, CommandTiming]]) -> None:
    """Print the timings by input size, and the growth between the last two sizes, which differ by a factor of 10."""
    rows = []
    for name, timings in jobs.items():
        *_, second_largest, largest = timings.values()
        for size, timing in timings.items():
            growth = _format_ratios(largest, second_largest) if timing is largest else ("", "")
            rows.append([name, f"{size:,}", *_format_seconds(timing), *growth])
    print_table(title, ["command", "size", "wall s", "CPU s", "growth, wall", "growth, CPU"], rows)


def _time_commands(commands: Mapping[K, CommandLine], rounds: int = 3) -> dict[K, CommandTiming]:
    """Return the median timing of each command over `rounds` interleaved rounds."""
    runs = run_interleaved(
        {str(key): partial(_time_command, command) for key, command in commands.items()}, rounds=rounds
    )
    return {key: CommandTiming(*map(statistics.median, zip(*runs[str(key)], strict=True))) for key in commands}


def _time_command(command: CommandLine) -> CommandTiming:
    def read_children_cpu_seconds() -> float:
        times = os.times()
        return times.children_user + times.children_system

    start_time, start_cpu_seconds = time.perf_counter(), read_children_cpu_seconds()
    process = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if process.returncode:
        raise SystemExit(f"{shlex.join(map(str, command))} exited with {process.returncode}: {process.stderr}")
    return CommandTiming(time.perf_counter() - start_time, read_children_cpu_seconds() - start_cpu_seconds)


def _capture_output(command: CommandLine) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _write_manifests(path: Path, manifests: list[Manifest]) -> Path:
    path.write_text(dump_yaml(manifests))
    return path


def _format_seconds(timing: CommandTiming) -> list[str]:
    return [f"{seconds:.2f}" for seconds in timing]


def _format_ratios(slower: CommandTiming, faster: CommandTiming) -> list[str]:
    return [f"{numerator / denominator:.1f}x" for numerator, denominator in zip(slower, faster, strict=True)]
