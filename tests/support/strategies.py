"""Hypothesis strategies for pods and nodes. They draw from few names, so that selectors and tolerations often match."""

from hypothesis import strategies as st

from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders

POOL_LABEL = "example.com/dedicated"
# No version of Kubernetes has this field.
UNKNOWN_FIELD = "fromTheFuture"


def _build_object_strategy(**optional):
    return st.fixed_dictionaries({UNKNOWN_FIELD: st.just({"a/b": [1, None]})}, optional=optional)


_keys = st.sampled_from([POOL_LABEL, ZONE_LABEL])
_values = st.sampled_from(["db", "1", "2"])
_effects = st.sampled_from(["NoSchedule", "NoExecute", "PreferNoSchedule"])
node_names = st.sampled_from(["n1", "n2", "n3", "n4"])
nodes = st.builds(
    builders.build_node,
    node_names,
    st.dictionaries(_keys, _values),
    cpu=st.sampled_from(["1", "4095m", "8"]),
    unschedulable=st.booleans(),
    taints=st.lists(st.fixed_dictionaries({"key": _keys, "value": _values, "effect": _effects}), max_size=1),
)

_operators = st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
_label_requirements = st.fixed_dictionaries(
    {"key": _keys, "operator": _operators, "values": st.lists(_values, max_size=2)}
)
_name_requirements = st.fixed_dictionaries(
    {
        "key": st.just("metadata.name"),
        "operator": st.sampled_from(["In", "NotIn"]),
        "values": st.lists(node_names, min_size=1, max_size=1),
    }
)
_terms = _build_object_strategy(
    matchExpressions=st.lists(_label_requirements, max_size=2), matchFields=st.lists(_name_requirements, max_size=1)
)
_node_selectors = _build_object_strategy(nodeSelectorTerms=st.lists(_terms, max_size=2))
_tolerations = _build_object_strategy(
    key=_keys, value=_values, effect=_effects, operator=st.sampled_from(["Exists", "Equal"])
)
scheduling_specs = _build_object_strategy(
    nodeName=st.sampled_from(["", "", "n1", "n2"]),
    nodeSelector=st.dictionaries(_keys, _values, max_size=1),
    tolerations=st.lists(_tolerations, max_size=2),
    affinity=_build_object_strategy(
        nodeAffinity=_build_object_strategy(requiredDuringSchedulingIgnoredDuringExecution=_node_selectors)
    ),
)

_resource_lists = st.dictionaries(
    st.sampled_from(["cpu", "memory", "example.com/a~b"]), st.sampled_from(["0", "100m", "700m", "2", "64Mi"])
)
_ports = _build_object_strategy(
    hostPort=st.sampled_from([0, 80, 443]), hostIP=st.sampled_from(["", "", "192.0.2.1", "127.0.0.1"])
)
_containers = _build_object_strategy(
    resources=_build_object_strategy(requests=_resource_lists, limits=_resource_lists),
    ports=st.lists(_ports, max_size=2),
    restartPolicy=st.just("Always"),
)
_owner_references = st.sampled_from(["ReplicaSet", "StatefulSet", "DaemonSet"]).map(
    lambda kind: [{"apiVersion": "apps/v1", "kind": kind, "controller": True}]
)
_metadata = _build_object_strategy(
    labels=st.dictionaries(st.sampled_from(["tier", "pod-template-hash"]), _values),
    annotations=st.dictionaries(st.sampled_from(["podwright.dev/applied", "podwright.dev/claim", "a"]), st.text()),
    ownerReferences=_owner_references,
)


@st.composite
def pods(draw):
    """Generate pod manifests as a mutating webhook receives them: defaulted, but not yet validated."""
    class_names = st.sampled_from(["", "high", "nope"])
    spec = draw(scheduling_specs) | draw(
        _build_object_strategy(priorityClassName=class_names, priority=st.sampled_from([0, 1000]))
    )
    for list_key, min_count in (("containers", 1), ("initContainers", 0)):
        containers = draw(st.lists(_containers, min_size=min_count, max_size=2))
        spec[list_key] = [container | {"name": f"{list_key[0]}{index}"} for index, container in enumerate(containers)]
        for resources in filter(None, (container.get("resources") for container in spec[list_key])):
            if resources.get("limits"):
                resources["requests"] = resources["limits"] | resources.get("requests", {})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": draw(_metadata), "spec": spec}
