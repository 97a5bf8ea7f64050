"""The latency that each benchmark target adds to pod creation through a real API server."""

import base64
from functools import partial
from statistics import median

import msgspec
import yaml

from bench import clusters, pods
from bench.measure import LoadTarget, compute_percentile, format_ratio, print_table, run_interleaved
from bench.targets import PEERS_DIRECTORY, PODWRIGHT, BenchmarkTarget, require_equal_pods, start_targets
from webhook.api.kinds import build_api_path
from webhook.api.meta import Manifest
from webhook.install.names import APP_NAME
from webhook.install.webhook_configurations import build_webhook_configurations, make_service_client_config_factory
from webhook.policy.config import DEFAULT_NAMESPACE
from webhook.sandbox import builders
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.processes import wait_for

_BETA_API_VERSION = "admissionregistration.k8s.io/v1beta1"
_API_SERVER_FLAGS = ("--feature-gates=MutatingAdmissionPolicy=true", f"--runtime-config={_BETA_API_VERSION}=true")
_POLICY_KIND, _BASELINE = "MutatingAdmissionPolicy", "no admission"
# All targets are registered at once and selected by this pod label, so that their trials can be interleaved.
_TARGET_LABEL = "example.com/benchmark"
# Many short rounds, so that a change in the machine's speed rarely falls between the trials of one round.
_LATENCY_ROUNDS, _LATENCY_REQUEST_COUNT = 31, 80
_THROUGHPUT_REQUEST_COUNT = 600


def run() -> None:
    with clusters.start_cluster(flags=_API_SERVER_FLAGS) as cluster, start_targets(cluster) as webhooks:
        control_plane = cluster.control_plane
        # Use a Service: with a loopback URL the API server would use HTTP/2, which it does not use in a cluster.
        service_spec = {"type": "ExternalName", "externalName": "localhost"}
        control_plane.api.create(builders.build_manifest("Service", APP_NAME, DEFAULT_NAMESPACE, spec=service_spec))
        for name, webhook in webhooks.items():
            control_plane.api.create(_build_webhook_configuration(name, webhook))
        _create_policies(control_plane.api)

        pods_by_target = {
            name: [_label_pod_for_target(name, pod) for pod in pods.generate_pods()]
            for name in (*webhooks, _POLICY_KIND)
        }
        for name, manifests in pods_by_target.items():
            wait_for(f"{name} to mutate pods", partial(_is_spread, control_plane.api, manifests[0]))
        require_equal_pods(
            {
                name: [control_plane.api.create(pod, dry_run=True) for pod in manifests]
                for name, manifests in pods_by_target.items()
            }
        )

        url = f"https://127.0.0.1:{control_plane.port}{build_api_path('Pod', pods.NAMESPACE)}?dryRun=All"
        pods_by_target[_BASELINE] = [_label_pod_for_target(_BASELINE, pod) for pod in pods.generate_pods()]
        targets = {
            name: LoadTarget(
                url,
                control_plane.directory / "ca.crt",
                list(map(msgspec.json.encode, manifests)),
                expected_text="" if name == _BASELINE else "business-high",
                token=control_plane.token,
            )
            for name, manifests in pods_by_target.items()
        }
        p50 = run_interleaved(
            {name: partial(_measure_median_latency, target) for name, target in targets.items()}, _LATENCY_ROUNDS
        )
        rates = run_interleaved(
            {name: partial(_measure_throughput, target) for name, target in targets.items()}, rounds=3
        )

    added_latency = {
        name: [latency - baseline for latency, baseline in zip(latencies, p50[_BASELINE], strict=True)]
        for name, latencies in p50.items()
    }
    rows = [
        (
            name,
            f"{median(p50[name]):.2f}",
            f"{median(added_latency[name]):.2f}",
            "" if name in (PODWRIGHT, _BASELINE) else format_ratio(added_latency[PODWRIGHT], added_latency[name]),
            f"{median(rates[name]):.0f}",
        )
        for name in targets
    ]
    header = ("admission", "p50 ms", "added ms", "Podwright / target", "creates/s, 32 clients")
    print_table("Dry-run creates through the API server", header, rows)


def _measure_median_latency(target: LoadTarget) -> float:
    return compute_percentile(target.send_requests(_LATENCY_REQUEST_COUNT, connections=1), 50)


def _measure_throughput(target: LoadTarget) -> float:
    samples = target.send_requests(_THROUGHPUT_REQUEST_COUNT, connections=32)
    return len(samples) / (max(sample.sent_at + sample.milliseconds / 1000 for sample in samples) - samples[0].sent_at)


def _is_spread(api: SandboxClient, pod: Manifest) -> bool:
    return "topologySpreadConstraints" in api.try_create(pod, dry_run=True).body.get("spec", ())


def _build_target_labels(name: str) -> Manifest:
    return {_TARGET_LABEL: name.lower().replace(" ", "-")}


def _label_pod_for_target(name: str, pod: Manifest) -> Manifest:
    pod["metadata"]["labels"] |= _build_target_labels(name)
    return pod


def _build_webhook_configuration(name: str, target: BenchmarkTarget) -> Manifest:
    """Return Podwright's default configuration, or for another target its first entry without reinvocation."""
    client_config_factory = make_service_client_config_factory(
        DEFAULT_NAMESPACE, base64.b64encode(target.ca_file.read_bytes()).decode()
    )
    configuration = build_webhook_configurations(client_config_factory, DEFAULT_NAMESPACE, frozenset())[0]
    if name != PODWRIGHT:
        configuration["metadata"]["name"] = _build_target_labels(name)[_TARGET_LABEL]
        configuration["webhooks"] = [configuration["webhooks"][0] | {"reinvocationPolicy": "Never"}]
    for entry in configuration["webhooks"]:
        entry["clientConfig"]["service"] |= {"port": target.port, "path": target.path}
        entry["objectSelector"] = {"matchLabels": _build_target_labels(name)}
    return configuration


def _create_policies(api: SandboxClient) -> None:
    for policy in yaml.safe_load_all((PEERS_DIRECTORY / "admission-policy.yaml").read_text()):
        spec = {
            "policyName": "bench",
            "matchResources": {"objectSelector": {"matchLabels": _build_target_labels(_POLICY_KIND)}},
        }
        spec |= {} if policy["kind"] == _POLICY_KIND else {"validationActions": ["Deny"]}
        collection = f"/apis/{policy['apiVersion']}/{policy['kind'].lower()[:-1]}"
        api.request("POST", f"{collection}ies", policy).require_body()
        api.request(
            "POST", f"{collection}ybindings", policy | {"kind": f"{policy['kind']}Binding", "spec": spec}
        ).require_body()
