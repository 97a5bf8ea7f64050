"""Nodes, workload operations and pod observations for the tests of rebalancing (`upkeep`)."""

import math
import re
from collections import Counter, defaultdict
from contextlib import contextmanager

from tests.support.pod_events import PodEventRecorder, is_pod_ready
from tests.support.webhook_cluster import WebhookCluster, grant_config_permissions
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL, build_container

SMALL_CONTAINER = build_container(requests={"cpu": "50m", "memory": "64Mi"})
# One large idle rack, and two small racks at 50% utilization. Each node is (rack, CPU count, utilization).
IMBALANCED_NODES = [("a", 32, 0)] * 8 + [("b", 8, 0.5)] * 5 + [("c", 8, 0.5)] * 3


def build_upkeep_config(action, *topology_keys, **extra_settings):
    return {
        "spread": {"levels": [{"topologyKey": key} for key in topology_keys or [RACK_LABEL]]},
        "upkeep": {"action": action, "moveAfter": "1s", "maxMoves": 20},
        **extra_settings,
    }


def start_upkeep_cluster(version, settings):
    """Start a full control plane and two replicas with the generated RBAC permissions for the config `settings`."""
    return WebhookCluster.start(version, replica_count=2, use_rbac=True, settings=settings, controllers=True)


def configure_upkeep(cluster, settings):
    """Grant the permissions that the config `settings` needs, and load it."""
    grant_config_permissions(cluster.control_plane, settings)
    cluster.configure(**settings)


def add_nodes(cluster, nodes, label_factory=lambda rack, _index: {RACK_LABEL: rack}):
    """Create `nodes`, each named after its rack and index (`b8`), with one pod that produces its utilization."""
    for index, (rack, cpu_count, utilization) in enumerate(nodes):
        name, labels = f"{rack}{index}", label_factory(rack, index)
        cluster.api.create(builders.build_node(name, labels, cpu=str(cpu_count), memory=f"{4 * cpu_count}Gi"))
        requests = {"cpu": f"{cpu_count * utilization:.2f}", "memory": f"{int(4096 * cpu_count * utilization)}Mi"}
        container = build_container(requests=requests)
        cluster.api.create(builders.build_pod(f"load-{name}", "kube-system", container, nodeName=name))


def list_rack_nodes(cluster, *racks):
    """Return the names of the nodes in `racks`, in order of creation."""
    names = (name for name in _fetch_node_labels(cluster) if name[0] in racks)
    return sorted(names, key=lambda name: int(name[1:]))


def create_filler_pods(cluster, node_names, **spec):
    """Exhaust the CPU of `node_names` until `delete_filler_pods` is called. `spec` is added to each pod's."""
    container = build_container(requests={"cpu": "64"})
    for name in node_names:
        cluster.api.create(builders.build_pod(f"filler-{name}", "kube-system", container, nodeName=name, **spec))


def delete_filler_pods(cluster, node_names):
    for name in node_names:
        cluster.api.delete("Pod", f"filler-{name}", "kube-system")


def scale_deployment(cluster, namespace, name, replicas):
    cluster.api.patch("Deployment", name, namespace, {"spec": {"replicas": replicas}}).require_body()


def start_rollout(cluster, namespace, name, release):
    """Set the pod template's `release` label."""
    patch = {"spec": {"template": {"metadata": {"labels": {"release": release}}}}}
    cluster.api.patch("Deployment", name, namespace, patch).require_body()


def count_pod_api_requests(cluster, verb, subresource=""):
    """Return the API server's count of successful pod requests from all clients, excluding dry runs."""
    metrics = cluster.api.request("GET", "/metrics").body["message"]
    labels = f'dry_run="",group="",resource="pods",scope="\\w+",subresource="{subresource}",verb="{verb}"'
    return sum(map(int, re.findall(rf'(?m)^apiserver_request_total{{code="20.",\S*{labels}\S* (\d+)', metrics)))


def list_pods(cluster, namespace):
    """Return the pods in `namespace` that are not terminating."""
    return [pod for pod in cluster.api.list_objects("Pod", namespace) if "deletionTimestamp" not in pod["metadata"]]


def list_racks_by_app(cluster, namespace):
    """Return the rack of each ready pod, grouped by the `app` label."""
    return _group_domains_by_app(list_pods(cluster, namespace), _fetch_node_labels(cluster), RACK_LABEL)


def find_skewed_apps(cluster, namespace, topology_keys=(RACK_LABEL,), excluded_nodes=(), pods=None):
    """Return the apps that are skewed over any of `topology_keys`.

    A domain is usable if it has a node outside `excluded_nodes`. `pods` defaults to the pods in `namespace`.
    """
    pods, node_labels = pods or list_pods(cluster, namespace), _fetch_node_labels(cluster)
    skewed_apps = set()
    for key in topology_keys:
        usable_domains = {labels[key] for name, labels in node_labels.items() if name not in excluded_nodes}
        domains_by_app = _group_domains_by_app(pods, node_labels, key)
        skewed_apps |= {app for app, domains in domains_by_app.items() if is_skewed(domains, usable_domains)}
    return skewed_apps


def is_skewed(domains, usable_domains):
    """Return True if pods in `domains` violate maxSkew 1. This oracle shares no code with the product.

    With usable domains a, b and c, the counts 2/1/0 are skewed, and 2/1/1 and 2/2/0 are not: a domain must also
    exceed its even share, rounded up.
    """
    counts = Counter(domains)
    max_count = max(counts.values(), default=0)
    min_count = min(counts[domain] for domain in usable_domains)
    return max_count > math.ceil(len(domains) / len(usable_domains)) and max_count - min_count > 1


@contextmanager
def record_pod_events(cluster, namespace):
    """Watch the pods and Deployments in `namespace` while the block runs, and yield the `PodEventRecorder`."""
    racks_by_node = {name: labels.get(RACK_LABEL) for name, labels in _fetch_node_labels(cluster).items()}
    with PodEventRecorder(cluster.api, namespace, racks_by_node) as recorder:
        yield recorder


def _fetch_node_labels(cluster):
    return {node["metadata"]["name"]: node["metadata"]["labels"] for node in cluster.api.list_objects("Node")}


def _group_domains_by_app(pods, node_labels, topology_key):
    domains_by_app = defaultdict(list)
    for pod in filter(is_pod_ready, pods):
        domains_by_app[pod["metadata"]["labels"]["app"]].append(node_labels[pod["spec"]["nodeName"]][topology_key])
    return domains_by_app
