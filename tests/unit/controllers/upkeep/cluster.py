"""Runs an upkeep controller against a FakeApiServer with one node in each of the zones a and b."""

from tests.support.admission import NAMESPACE, transform_for_cache
from tests.unit.controllers.replica import FakeReplica
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders


def put_ready_pods(server, name, *node_names, **spec):
    """Store and return one ready pod of the StatefulSet `name` for each of `node_names`."""
    pod = build_pod_from_manifest(builders.build_workload("StatefulSet", name, NAMESPACE, **spec), NAMESPACE)
    return [
        server.put_object(
            pod
            | {
                "metadata": pod["metadata"] | {"name": f"{name}-{index}"},
                "spec": pod["spec"]
                | {"nodeName": node_name, "priority": 0, "preemptionPolicy": "PreemptLowerPriority"},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            }
        )
        for index, node_name in enumerate(node_names)
    ]


async def start_replica(server, controller_type, **upkeep):
    replica = FakeReplica(server, controller_type, config={"upkeep": upkeep})
    for name in ("a1", "b1"):
        replica.context.snapshot.put_object(transform_for_cache(builders.build_node(name, {ZONE_LABEL: name[0]})))
    return await replica.start()
