"""Pods as controllers submit them, and the AdmissionReviews that the API server sends for them."""

import random
from collections.abc import Iterable

import msgspec

from webhook.api.meta import Manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.client import SandboxClient

NAMESPACE = "shop"
DISTINCT_POD_COUNT = 500
_CHART_WORKLOAD_COUNT = 20
# load.go replaces this with a serial number in the uid, name, revision, checksum and memory request of every review.
SERIAL_PLACEHOLDER = "7777777"
# By review size: the number of containers per pod, and of environment variables per container.
POD_SIZES = {"2.5 kB": (1, 0), "8 kB": (2, 4), "100 kB": (8, 72)}
TYPICAL_SIZE = "8 kB"
CONTROLLER_USER = {
    "username": "system:serviceaccount:kube-system:replicaset-controller",
    "groups": ["system:authenticated"],
}


def generate_pods(size: str = TYPICAL_SIZE) -> list[Manifest]:
    rng = random.Random(size)
    return [_generate_pod(rng, f"service-{index}", *POD_SIZES[size]) for index in range(DISTINCT_POD_COUNT)]


def build_chart_pods(api: SandboxClient) -> dict[str, list[Manifest]]:
    """Return typical pods with the scheduling fields of third-party charts, by shape, with the API server's defaults.

    A merge may read the pod's ReplicaSet, so this creates one per workload, and its name has no serial number.
    """
    pods_by_shape: dict[str, list[Manifest]] = {}
    for pod in generate_pods()[:_CHART_WORKLOAD_COUNT]:
        metadata = pod["metadata"]
        owner_name = metadata["ownerReferences"][0]["name"] = metadata["labels"]["app.kubernetes.io/name"]
        selector = {"matchLabels": {key: value for key, value in metadata["labels"].items() if key.startswith("app.")}}
        replica_set_spec = {
            "replicas": 6,
            "selector": {"matchLabels": {key: value for key, value in metadata["labels"].items() if key != "team"}},
            "template": {"metadata": {"labels": metadata["labels"]}, "spec": pod["spec"]},
        }
        api.create(
            builders.build_manifest("ReplicaSet", owner_name, NAMESPACE, metadata["labels"], spec=replica_set_spec)
        )
        for shape, fields in _build_chart_shapes(selector).items():
            pods_by_shape.setdefault(shape, []).append(pod | {"spec": pod["spec"] | fields})
    return {shape: apply_server_defaults(api, manifests) for shape, manifests in pods_by_shape.items()}


def _build_chart_shapes(selector: Manifest) -> dict[str, Manifest]:
    """Return pod spec fields by shape. `selector` matches all revisions of the workload, as a chart's does."""

    def build_constraint_field(topology_key: str, action: str) -> Manifest:
        constraint = {"maxSkew": 1, "topologyKey": topology_key, "whenUnsatisfiable": action, "labelSelector": selector}
        return {"topologySpreadConstraints": [constraint]}

    def build_preference_field(affinity_type: str, **term: Manifest) -> Manifest:
        terms = [{"weight": 1, **term}]
        return {"affinity": {affinity_type: {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}

    architecture = {"matchExpressions": [{"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]}]}
    return {
        "a hard zone constraint": build_constraint_field(ZONE_LABEL, "DoNotSchedule"),
        "a hard hostname constraint": build_constraint_field(HOSTNAME_LABEL, "DoNotSchedule"),
        "a soft hostname constraint": build_constraint_field(HOSTNAME_LABEL, "ScheduleAnyway"),
        "a preferred node affinity": build_preference_field("nodeAffinity", preference=architecture),
        "a preferred pod anti-affinity": build_preference_field(
            "podAntiAffinity", podAffinityTerm={"topologyKey": HOSTNAME_LABEL, "labelSelector": selector}
        ),
    }


def apply_server_defaults(api: SandboxClient, manifests: Iterable[Manifest]) -> list[Manifest]:
    """Return `manifests` with the API server's defaults and managedFields. LimitRanger must be disabled."""
    defaulted_pods = [api.create(pod, dry_run=True) for pod in manifests]
    for pod in defaulted_pods:
        for field in ("name", "uid", "creationTimestamp", "generation"):
            pod["metadata"].pop(field, None)
        pod["status"] = {}
    return defaulted_pods


def encode_review(manifest: Manifest, namespace: str = NAMESPACE, user: Manifest = CONTROLLER_USER) -> bytes:
    group, _, version = manifest["apiVersion"].rpartition("/")
    kind = {"group": group, "version": version, "kind": manifest["kind"]}
    resource = {"group": group, "version": version, "resource": f"{manifest['kind'].lower()}s"}
    request = {
        "uid": f"0{SERIAL_PLACEHOLDER}-ce2a-4c46-b001-4d768f087d2c",
        "kind": kind,
        "resource": resource,
        "requestKind": kind,
        "requestResource": resource,
        "namespace": namespace,
        "operation": "CREATE",
        "userInfo": user,
        "object": manifest | {"metadata": manifest["metadata"] | {"namespace": namespace}},
        "oldObject": None,
        "dryRun": True,
        "options": {"kind": "CreateOptions", "apiVersion": "meta.k8s.io/v1", "dryRun": ["All"]},
    }
    return msgspec.json.encode({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": request})


def _generate_pod(rng: random.Random, app: str, container_count: int, env_var_count: int) -> Manifest:
    revision = f"{SERIAL_PLACEHOLDER}{rng.getrandbits(12):03x}"
    labels = {"app.kubernetes.io/name": app, "app.kubernetes.io/instance": f"{app}-eu", "pod-template-hash": revision}
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-{revision}", "controller": True}
    metadata = {
        "generateName": f"{app}-{revision}-",
        "namespace": NAMESPACE,
        "labels": labels | {"team": rng.choice(("payments", "search", "growth"))},
        "ownerReferences": [owner | {"uid": "6f1c2a34-0b7e-4d55-9a10-3c2b1d0e9f88"}],
    }
    spec: Manifest = {
        "containers": [_generate_container(rng, app, index, env_var_count) for index in range(container_count)]
    }
    if env_var_count:
        checksum = f"{rng.getrandbits(228):057x}{SERIAL_PLACEHOLDER}"
        metadata["annotations"] = {"checksum/config": checksum, "prometheus.io/scrape": "true"}
        spec["volumes"] = [{"name": "config", "configMap": {"name": app}}]
    else:
        spec["automountServiceAccountToken"] = False
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _generate_container(rng: random.Random, app: str, container_index: int, env_var_count: int) -> Manifest:
    """Generate a container. The first sets some requests and limits; the others set a CPU request or nothing."""
    cpu = {"cpu": f"{rng.randint(10, 500)}m"}
    if container_index:
        requests, limits = rng.choice(((None, None), (None, None), (cpu, None)))
    else:
        requests, limits = cpu | {"memory": f"3{SERIAL_PLACEHOLDER}"}, rng.choice(({"cpu": "1"}, None))
    container = builders.build_container(
        f"part-{container_index}", requests, limits, image=f"registry.example.com/{app}:1.{container_index}"
    )
    if not env_var_count:
        return container
    port = 8080 + container_index
    env = [
        {"name": f"SETTING_{index}", "value": f"https://service-{rng.randrange(999)}.shop.svc:8443/v1"}
        if index % 4
        else {"name": f"SECRET_{index}", "valueFrom": {"secretKeyRef": {"name": app, "key": f"key-{index}"}}}
        for index in range(env_var_count)
    ]
    return container | {
        "ports": [{"name": f"http-{container_index}", "containerPort": port}],
        "env": env,
        "volumeMounts": [{"name": "config", "mountPath": "/etc/app"}],
        "livenessProbe": {"httpGet": {"path": "/healthz", "port": port}, "initialDelaySeconds": 5},
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": port}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
