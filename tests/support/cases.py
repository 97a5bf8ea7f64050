"""Seeded LimitRanges, pods and PersistentVolumeClaims at the boundaries of what the built-in plugins accept.

The LimitRanges of one namespace never have conflicting defaults, because the API server would choose one at random.
"""

import random
from dataclasses import dataclass, field
from decimal import Decimal

from tests.support.wait import wait_until
from tests.support.webhook_cluster import generate_name
from webhook.api.quantity import parse_millis
from webhook.sandbox import builders

GPU = "example.com/gpu"
HUGEPAGES = "hugepages-2Mi"
PRIORITY_CLASSES = [
    builders.build_priority_class("high", 1000),
    builders.build_priority_class("non-preempting", 500, preemptionPolicy="Never"),
    builders.build_priority_class("lowest", -(2**31)),
    builders.build_priority_class("zero", 0),
]
RUNTIME_CLASS = builders.build_manifest(
    "RuntimeClass", "heavy", handler="heavy", overhead={"podFixed": {"cpu": "250m", "memory": "64Mi"}}
)

_MEBIBYTE_MILLIS = 2**20 * 1000
# In milli-units, ascending. There are few values, so that a request often equals a minimum or maximum.
_AMOUNTS_BY_RESOURCE = {
    "cpu": [10, 100, 250, 500, 1000, 2007, 4030],
    "memory": [
        16 * _MEBIBYTE_MILLIS,
        10**11,
        128 * _MEBIBYTE_MILLIS,
        512 * _MEBIBYTE_MILLIS,
        1024 * _MEBIBYTE_MILLIS,
        1536 * _MEBIBYTE_MILLIS,
        4096 * _MEBIBYTE_MILLIS,
    ],
    "ephemeral-storage": [64 * _MEBIBYTE_MILLIS, 1024 * _MEBIBYTE_MILLIS, 2048 * _MEBIBYTE_MILLIS, 10**13],
    GPU: [1000, 2000, 4000],
    HUGEPAGES: [2 * _MEBIBYTE_MILLIS, 4 * _MEBIBYTE_MILLIS, 8 * _MEBIBYTE_MILLIS],
    "storage": [1024 * _MEBIBYTE_MILLIS, 5120 * _MEBIBYTE_MILLIS, 10**13, 10240 * _MEBIBYTE_MILLIS],
}
# Because of floating-point rounding, the API server denies a ratio of exactly 2.007 or 4.03 under the same maximum.
_RATIOS = ["1", "1.1", "2", "2.007", "4.03", "10", "1000"]
_EDGE_CASE_QUANTITIES = [
    "0",
    "1n",
    "+1",
    "01",
    "5.",
    ".5",
    "1e3",
    "1E2",
    "12e-1",
    "0.1Gi",
    "1.0005",
    "9P",
    "10P",
    "9E",
    "7Ei",
    1,
    0.1,
]
_PODS_PER_SCENARIO = 8


@dataclass
class ParityScenario:
    namespace: str
    limit_ranges: list = field(default_factory=list)
    pods: list = field(default_factory=list)
    claims: list = field(default_factory=list)


def generate_scenarios(count, seed=0, *, pod_level=True):
    """Return scenarios with at least `count` pods and claims in total. `pod_level` resources need Kubernetes 1.34."""
    scenarios = []
    while sum(len(scenario.pods) + len(scenario.claims) for scenario in scenarios) < count:
        index = len(scenarios)
        scenarios.append(_generate_scenario(random.Random(f"{seed}/{index}"), f"case-{seed}-{index}", pod_level))
    return scenarios


def install_scenarios(control_plane, scenarios):
    """Create the classes, namespaces and LimitRanges of `scenarios`, and remove invalid LimitRanges from them."""
    for manifest in (*PRIORITY_CLASSES, RUNTIME_CLASS):
        control_plane.api.apply(manifest)
    for scenario in scenarios:
        control_plane.create_namespace(scenario.namespace)
        scenario.limit_ranges = [
            limit_range for limit_range in scenario.limit_ranges if control_plane.api.try_apply(limit_range).ok
        ]
    wait_for_limit_ranges(control_plane)


def wait_for_limit_ranges(control_plane):
    """Wait until LimitRanger applies every stored LimitRange.

    Watch events are ordered, so once an update of a marker LimitRange takes effect, every earlier write has too.
    """
    namespace = control_plane.create_namespace(generate_name("marker"))

    def fetch_default_cpu_limit():
        pod = control_plane.api.try_create(builders.build_pod("probe", namespace), dry_run=True).body
        return pod.get("spec", {}).get("containers", [{}])[0].get("resources", {}).get("limits", {}).get("cpu")

    for cpu in ("1", "2"):
        control_plane.api.apply(builders.build_limit_range("marker", namespace, default={"cpu": cpu}))
        wait_until(lambda cpu=cpu: fetch_default_cpu_limit() == cpu)


def extract_admitted_values(pod):
    """Return the fields of `pod` that Priority and LimitRanger set, with quantities parsed into milli-units."""

    def parse_resources(resources):
        return {
            field_name: {
                name: parse_millis(str(quantity))
                for name, quantity in ((resources or {}).get(field_name) or {}).items()
            }
            for field_name in ("requests", "limits")
        }

    spec = pod["spec"]
    containers = spec["containers"] + spec.get("initContainers", [])
    return {
        "priority": [spec.get(key) for key in ("priorityClassName", "priority", "preemptionPolicy")],
        "containers": {container["name"]: parse_resources(container.get("resources")) for container in containers},
        "pod": parse_resources(spec.get("resources")),
    }


def generate_resources(rng, resource_names=("cpu", "memory"), probability=0.45):
    """Return random requests and limits. `probability` is the chance that each of `resource_names` is included."""
    resources = {"requests": {}, "limits": {}}
    for name in resource_names:
        if rng.random() > probability:
            continue
        request, limit = _choose_boundary_amount(rng, name), _choose_boundary_amount(rng, name)
        if name in (GPU, HUGEPAGES) and rng.random() < 0.85:
            request = limit = rng.choice(_AMOUNTS_BY_RESOURCE[name])
        elif rng.random() < 0.2:
            limit = int(request * Decimal(rng.choice(_RATIOS[:5]))) + rng.choice([0, 0, 1])
        elif rng.random() < 0.93:
            request, limit = sorted((request, limit))
        for field_name, amount in (("requests", request), ("limits", limit)):
            if rng.random() < 0.7:
                resources[field_name][name] = (
                    rng.choice(_EDGE_CASE_QUANTITIES) if rng.random() < 0.05 else _format_random_quantity(rng, amount)
                )
    return resources


def _generate_scenario(rng, namespace, pod_level):
    resource_names = ["cpu", "memory", *(name for name in ("ephemeral-storage", GPU, HUGEPAGES) if rng.random() < 0.15)]
    scenario = ParityScenario(namespace)
    resource_groups = rng.choices([[], [resource_names], [resource_names[:1], resource_names[1:]]], [1, 7, 2])[0]
    for index, resource_group in enumerate(resource_groups):
        items = [_generate_container_item(rng, resource_group)] if rng.random() < 0.85 else []
        if rng.random() < 0.4:
            items.append(_generate_limit_range_item(rng, "Pod", resource_names[:2], 0.3))
        if rng.random() < 0.4:
            items.append(_generate_limit_range_item(rng, "PersistentVolumeClaim", ["storage"], 0.7))
        rng.shuffle(items)
        scenario.limit_ranges.append(builders.build_limit_range(f"range-{index}", namespace, *items))
    scenario.pods = [
        _generate_pod(rng, f"pod-{index}", namespace, resource_names, pod_level) for index in range(_PODS_PER_SCENARIO)
    ]
    claim_resources = {"requests": {"storage": _format_random_quantity(rng, _choose_boundary_amount(rng, "storage"))}}
    spec = {"accessModes": ["ReadWriteOnce"], "resources": claim_resources}
    scenario.claims = [builders.build_manifest("PersistentVolumeClaim", "claim", namespace, spec=spec)]
    return scenario


def _generate_limit_range_item(rng, item_type, resource_names, probability):
    item = {"type": item_type, "min": {}, "max": {}, "maxLimitRequestRatio": {}}
    for name in resource_names:
        amounts = _AMOUNTS_BY_RESOURCE[name]
        if rng.random() < probability:
            item["min"][name] = _format_random_quantity(rng, rng.choice(amounts[:2]))
        if rng.random() < probability:
            item["max"][name] = _format_random_quantity(rng, rng.choice(amounts[-3:]))
        if rng.random() < probability / 2:
            item["maxLimitRequestRatio"][name] = rng.choice(_RATIOS)
    return item


def _generate_container_item(rng, resource_names):
    item = _generate_limit_range_item(rng, "Container", resource_names, 0.45) | {"default": {}, "defaultRequest": {}}
    for name in resource_names:
        amounts = _AMOUNTS_BY_RESOURCE[name]
        for key, choices in (("defaultRequest", amounts[1:3]), ("default", amounts[2:5])):
            if rng.random() < 0.5:
                item[key][name] = _format_random_quantity(rng, rng.choice(choices))
    return item


def _generate_pod(rng, name, namespace, resource_names, pod_level):
    def generate_containers(prefix, count, **fields):
        return [
            builders.build_container(f"{prefix}{index}", **generate_resources(rng, resource_names), **fields)
            for index in range(count)
        ]

    spec = {}
    if rng.random() < 0.35:
        spec["initContainers"] = [
            *generate_containers("init", rng.randint(0, 2)),
            *generate_containers("sidecar", rng.randint(0, 2), restartPolicy="Always"),
        ]
        rng.shuffle(spec["initContainers"])
    if rng.random() < 0.15 and pod_level:
        spec["resources"] = generate_resources(
            rng, resource_names if rng.random() < 0.2 else resource_names[:2], probability=0.8
        )
    if rng.random() < 0.1:
        spec["runtimeClassName"] = "heavy"
    if rng.random() < 0.4:
        class_names = ["high", "non-preempting", "lowest", "zero", "system-node-critical", "unknown"]
        spec["priorityClassName"] = rng.choice(class_names)
    if rng.random() < 0.1:
        spec["priority"] = rng.choice([0, 0, 500, 1000, 2**31 - 1])
    if rng.random() < 0.1:
        spec["preemptionPolicy"] = rng.choice(["Never", "PreemptLowerPriority"])
    return builders.build_pod(name, namespace, *generate_containers("app", rng.choice([1, 1, 2, 3])), **spec)


def _choose_boundary_amount(rng, resource_name):
    step = 1 if resource_name == "cpu" else 1000
    return rng.choice(_AMOUNTS_BY_RESOURCE[resource_name]) + rng.choice([0, 0, 0, 0, step, -step])


def _format_random_quantity(rng, amount):
    formats = [f"{amount}m", f"{Decimal(amount) / 1000:f}", f"{amount}e-3", f"{amount * 1000}u"]
    if amount % _MEBIBYTE_MILLIS == 0:
        formats += [
            f"{amount // _MEBIBYTE_MILLIS}Mi",
            f"{Decimal(amount // _MEBIBYTE_MILLIS) / 1024:f}Gi",
            f"{amount // _MEBIBYTE_MILLIS * 1024}Ki",
        ]
    return rng.choice(formats)
