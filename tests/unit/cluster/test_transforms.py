"""The transforms that informers apply before caching an object."""

import msgspec

from webhook.api.store import Store
from webhook.cluster.transforms import decode_and_transform
from webhook.sandbox import builders


def transform_node(resource_version, ready_status, **labels):
    node = builders.build_node("n1", labels)
    node["metadata"] |= {"resourceVersion": resource_version, "uid": "1234"}
    disk_pressure = {"type": "DiskPressure", "status": "False", "lastHeartbeatTime": resource_version}
    node["status"]["conditions"] = [disk_pressure, {"type": "Ready", "status": ready_status}]
    return decode_and_transform("Node", msgspec.json.encode(node))[1]


def test_node_transform_ignores_heartbeats_but_retains_readiness_and_labels():
    node = transform_node("1", "True")
    assert (node.is_ready(), node.metadata.uid) == (True, "1234")
    assert node == transform_node("2", "True") != transform_node("2", "True", pool="a")
    assert not transform_node("2", "Unknown").is_ready()


def test_store_lists_unlisted_keys_by_identity_when_values_are_equal():
    store, listed_object, deleted_object = Store(), ["same"], ["same"]
    store.put(("shop", "listed"), listed_object)
    store.put(("shop", "deleted"), deleted_object)
    assert store.list_keys_excluding("shop", [listed_object, None]) == [("shop", "deleted")]
