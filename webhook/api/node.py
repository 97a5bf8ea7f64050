"""The fields of a Node that affect scheduling."""

from msgspec import field

from webhook.api.meta import ApiObject, FrozenPartialStruct, PartialStruct
from webhook.api.quantity import RawQuantity, canonicalize_resource_lists, parse_millis


class Taint(FrozenPartialStruct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSpec(PartialStruct):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class NodeCondition(PartialStruct):
    type: str = ""
    status: str = ""


class NodeStatus(PartialStruct):
    allocatable: dict[str, RawQuantity] = {}
    conditions: tuple[NodeCondition, ...] = ()

    def __post_init__(self) -> None:
        canonicalize_resource_lists(self.allocatable)


class Node(ApiObject):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)

    def parse_allocatable(self) -> dict[str, int]:
        return {name: parse_millis(str(raw_quantity)) for name, raw_quantity in self.status.allocatable.items()}

    def is_ready(self) -> bool:
        return NodeCondition("Ready", "True") in self.status.conditions

    def get_taints(self) -> dict[tuple[str, str], str]:
        """Return the taint values by key and effect. A cordon counts as its taint, which a controller adds later."""
        cordon = {("node.kubernetes.io/unschedulable", "NoSchedule"): ""} if self.spec.unschedulable else {}
        return cordon | {(taint.key, taint.effect): taint.value for taint in self.spec.taints}

    def get_blocking_taints(self) -> dict[tuple[str, str], str]:
        return {
            (key, effect): value for (key, effect), value in self.get_taints().items() if effect != "PreferNoSchedule"
        }
