"""Sends the same cases to an unmodified API server, and to one where Podwright replaces Priority and LimitRanger."""

import random
import re
from collections import Counter

import pytest

from tests.support import cases
from tests.support.cases import extract_admitted_values
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.api.kinds import build_api_path
from webhook.sandbox import builders

_BUILTIN_VIOLATION = re.compile(r"(?:(minimum|maximum) (\S+) usage|([\w./-]+) max limit to request (ratio)) per (\w+)")
_PODWRIGHT_VIOLATION = re.compile(r"limits/[\w-]+: (pod|claim|.*?\"): (?:total )?(\S+) .*?(minimum|maximum|Ratio)")


@pytest.fixture(scope="module")
def baseline(control_plane):
    """An API server with the built-in plugins."""
    return control_plane


@pytest.fixture(scope="module")
def cluster(kubernetes):
    """An API server on which Podwright replaces the built-in plugins."""
    with WebhookCluster.start(kubernetes, builtin_plugins=False) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def case_count(request):
    return request.config.getoption("--cases")


def generate_scenarios(case_count, seed, kubernetes):
    return cases.generate_scenarios(case_count, seed, pod_level=kubernetes >= "1.34")


def extract_outcome(response):
    if not response.ok:
        return response.status
    return extract_admitted_values(response.body) if response.body["kind"] == "Pod" else response.body["spec"]


def parse_builtin_violations(message):
    return {
        (scope, bound_resource or ratio_resource, kind or ratio)
        for kind, bound_resource, ratio_resource, ratio, scope in _BUILTIN_VIOLATION.findall(message)
    }


def parse_podwright_violations(message):
    scopes = {"pod": "Pod", "claim": "PersistentVolumeClaim"}
    matches = _PODWRIGHT_VIOLATION.findall(message)
    return {(scopes.get(subject, "Container"), resource, kind.lower()) for subject, resource, kind in matches}


def assert_same_outcome(expected, actual, case, scenario):
    context = (case, scenario.limit_ranges, expected.message, actual.message)
    if "riority" in expected.message and expected.status == 403:
        # The plugin denies before schema validation, and a validating webhook after it.
        assert not actual.ok, context
        assert "priority/" in actual.message or actual.status == 422, context
        return
    assert extract_outcome(actual) == extract_outcome(expected), context
    if expected.status == 403:
        expected_violations = parse_builtin_violations(expected.message)
        actual_violations = parse_podwright_violations(actual.message)
        # LimitRanger stops at the first violated LimitRange.
        assert expected_violations <= actual_violations, context
        assert len(scenario.limit_ranges) > 1 or expected_violations == actual_violations, context


def set_global_default(control_planes, name):
    """Make the class `name` the global default on each of `control_planes`, or unset the default if it is None."""
    # The API server denies a second global default, so the new one is applied last.
    classes = sorted(cases.PRIORITY_CLASSES, key=lambda manifest: manifest["metadata"]["name"] == name)
    for control_plane in control_planes:
        api = control_plane.api
        for manifest in classes:
            class_name = manifest["metadata"]["name"]
            api.apply(manifest | {"globalDefault": class_name == name})
            if class_name != name:
                wait_until(lambda api=api, class_name=class_name: fetch_default_class(api) != class_name)
        wait_until(lambda api=api: fetch_default_class(api) == name)


def fetch_default_class(api):
    response = api.try_create(builders.build_pod("probe", "default"), dry_run=True)
    return response.body.get("spec", {}).get("priorityClassName")


def test_create_decisions_and_values_match_builtin_plugins(baseline, cluster, case_count, kubernetes):
    cluster.configure(limits={"repair": False})
    scenarios = generate_scenarios(case_count, 1, kubernetes)
    for control_plane in (baseline, cluster.control_plane):
        cases.install_scenarios(control_plane, scenarios)
    status_counts = Counter()
    global_defaults = ["non-preempting", "zero", "high", None]
    for offset, global_default in enumerate(global_defaults):
        set_global_default((baseline, cluster.control_plane), global_default)
        for scenario in scenarios[offset :: len(global_defaults)]:
            for case in scenario.pods + scenario.claims:
                expected, actual = (api.try_create(case, dry_run=True) for api in (baseline.api, cluster.api))
                assert_same_outcome(expected, actual, case, scenario)
                status_counts[case["kind"], expected.status] += 1
    print(f"\n{status_counts.total()} cases agree: {dict(status_counts)}")
    assert min(status_counts["Pod", 201], status_counts["Pod", 403], status_counts["Pod", 422]) > case_count / 20
    assert min(status_counts["PersistentVolumeClaim", 201], status_counts["PersistentVolumeClaim", 403]) > 0


def test_update_without_priority_fields_matches_priority_plugin(baseline, cluster):
    cluster.configure()
    pod, path = builders.build_pod("replaced", "default"), build_api_path("Pod", "default", "replaced")
    for api in (baseline.api, cluster.api):
        stored_pod = api.create(pod)
        spec = {key: value for key, value in stored_pod["spec"].items() if key not in ("priority", "preemptionPolicy")}
        assert len(spec) == len(stored_pod["spec"]) - 2
        assert api.request("PUT", path, stored_pod | {"spec": spec}).require_body()["spec"] == stored_pod["spec"]


def test_resize_of_terminating_pod_matches_limit_ranger(baseline, cluster, kubernetes):
    if kubernetes < "1.33":
        pytest.skip("pods/resize requires Kubernetes 1.33")
    cluster.configure()

    def assert_resize_allowed_once_terminating(control_plane):
        api, namespace = control_plane.api, control_plane.create_namespace("terminating")
        api.create(builders.build_pod("pod", namespace, builders.build_container(limits={"cpu": "1"})))
        api.create(builders.build_limit_range("team", namespace, max={"cpu": "1"}))
        oversized_container = builders.build_container(requests={"cpu": "2"}, limits={"cpu": "2"})
        oversized_pod = builders.build_pod("probe", namespace, oversized_container)
        wait_until(lambda: api.try_create(oversized_pod, dry_run=True).status == 403)
        resize = {"spec": {"containers": [oversized_container]}}
        assert api.patch("Pod", "pod", namespace, resize, "/resize").status == 403
        api.patch("Pod", "pod", namespace, {"metadata": {"finalizers": ["example.com/keep"]}}).require_body()
        api.delete("Pod", "pod", namespace)
        assert api.patch("Pod", "pod", namespace, resize, "/resize").status == 200

    assert_resize_allowed_once_terminating(baseline)
    assert_resize_allowed_once_terminating(cluster.control_plane)


def test_resize_decisions_and_values_match_limit_ranger(baseline, cluster, case_count, kubernetes):
    if kubernetes < "1.33":
        pytest.skip("pods/resize requires Kubernetes 1.33")
    cluster.configure(limits={"repair": False})
    rng, status_counts, stored_pods = random.Random(2), Counter(), []
    scenarios = generate_scenarios(case_count // 2, 2, kubernetes)

    def create_pods(scenario, pods):
        for pod in pods:
            expected, actual = (api.try_create(pod) for api in (baseline.api, cluster.api))
            assert_same_outcome(expected, actual, pod, scenario)
            if expected.ok:
                stored_pods.append((scenario, pod))

    # Half of the pods are created before their LimitRanges.
    for control_plane in (baseline, cluster.control_plane):
        cases.install_scenarios(control_plane, [cases.ParityScenario(scenario.namespace) for scenario in scenarios])
    for scenario in scenarios:
        create_pods(scenario, scenario.pods[::2])
    for control_plane in (baseline, cluster.control_plane):
        cases.install_scenarios(control_plane, scenarios)
    for scenario in scenarios:
        create_pods(scenario, scenario.pods[1::2])

    for scenario, pod in stored_pods:
        resize = {
            "spec": {"containers": [{"name": "app0", "resources": cases.generate_resources(rng, probability=0.7)}]}
        }
        name = pod["metadata"]["name"]
        expected, actual = (
            api.patch("Pod", name, scenario.namespace, resize, "/resize") for api in (baseline.api, cluster.api)
        )
        assert_same_outcome(expected, actual, (pod, resize), scenario)
        status_counts[expected.status] += 1
    print(f"\n{status_counts.total()} resizes agree: {dict(status_counts)}")
    assert min(status_counts[200], status_counts[403]) > 0


def test_repair_changes_only_denied_pods_and_preserves_declared_values(baseline, cluster, case_count, kubernetes):
    cluster.configure()
    scenarios = generate_scenarios(case_count, 3, kubernetes)
    for control_plane in (baseline, cluster.control_plane):
        cases.install_scenarios(control_plane, scenarios)
    repaired_count = 0
    for scenario in scenarios:
        for pod in scenario.pods:
            expected, actual = (api.try_create(pod, dry_run=True) for api in (baseline.api, cluster.api))
            if expected.ok:
                assert extract_outcome(actual) == extract_outcome(expected), pod
            elif actual.ok:
                repaired_count += 1
                assert "limits.repair" in get_applied_annotation(actual.body), pod
                admitted_containers = extract_admitted_values(actual.body)["containers"]
                for name, declared_resources in extract_admitted_values(pod)["containers"].items():
                    for field_name, amounts in declared_resources.items():
                        assert amounts.items() <= admitted_containers[name][field_name].items()
    assert repaired_count


def test_claim_is_validated_on_update_unless_terminating(baseline, cluster):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}}
    for control_plane in (baseline, cluster.control_plane):
        namespace = control_plane.create_namespace("claims")
        control_plane.api.create(builders.build_manifest("PersistentVolumeClaim", "data", namespace, spec=spec))
        control_plane.api.create(
            builders.build_limit_range("small", namespace, {"type": "PersistentVolumeClaim", "max": {"storage": "1Gi"}})
        )
        cases.wait_for_limit_ranges(control_plane)
        patch_arguments = ("PersistentVolumeClaim", "data", namespace, {"metadata": {"labels": {"a": "b"}}})
        assert control_plane.api.patch(*patch_arguments).status == 403
        control_plane.api.delete("PersistentVolumeClaim", "data", namespace)
        assert control_plane.api.patch(*patch_arguments).ok


def test_quantity_that_overflows_limit_ranger_is_denied(baseline, cluster):
    """LimitRanger overflows at 2**63, and admits the pod."""
    pod = builders.build_pod(
        "huge", "overflow", builders.build_container(requests={"memory": "1"}, limits={"memory": "10E"})
    )
    for control_plane in (baseline, cluster.control_plane):
        control_plane.api.create(
            builders.build_limit_range("small", control_plane.create_namespace("overflow"), max={"memory": "1Gi"})
        )
        cases.wait_for_limit_ranges(control_plane)
    assert [api.try_create(pod, dry_run=True).status for api in (baseline.api, cluster.api)] == [201, 403]
