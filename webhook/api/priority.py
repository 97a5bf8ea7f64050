"""PriorityClasses, and the resolution of the global default."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Meta

from webhook.api.meta import ApiObject, ObjectMeta


class PriorityClass(ApiObject):
    value: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    global_default: bool = False
    preemption_policy: Literal["PreemptLowerPriority", "Never"] = "PreemptLowerPriority"


# Applies to a pod without a priorityClassName in a cluster without a globalDefault class.
NO_PRIORITY_CLASS = PriorityClass(ObjectMeta())
NODE_CRITICAL = PriorityClass(ObjectMeta("system-node-critical"), 2_000_001_000)
CLUSTER_CRITICAL = PriorityClass(ObjectMeta("system-cluster-critical"), 2_000_000_000)
SYSTEM_CLASSES = {priority_class.metadata.name: priority_class for priority_class in (NODE_CRITICAL, CLUSTER_CRITICAL)}


class PriorityClasses:
    """The PriorityClasses of a cluster. The two system classes are always included."""

    def __init__(self, classes: Iterable[PriorityClass] = ()) -> None:
        self.by_name = SYSTEM_CLASSES | {priority_class.metadata.name: priority_class for priority_class in classes}
        self._update_default()

    def __iter__(self) -> Iterator[PriorityClass]:
        return iter(self.by_name.values())

    def put(self, priority_class: PriorityClass) -> None:
        self.by_name[priority_class.metadata.name] = priority_class
        if priority_class.global_default or priority_class.metadata.name == self.default.metadata.name:
            self._update_default()

    def remove(self, name: str) -> None:
        if name not in SYSTEM_CLASSES and self.by_name.pop(name, None) is self.default:
            self._update_default()

    def _update_default(self) -> None:
        # A race can create several global defaults. The API server then uses the one with the lowest value.
        global_defaults = (priority_class for priority_class in self if priority_class.global_default)
        self.default = min(
            global_defaults,
            key=lambda priority_class: (priority_class.value, priority_class.metadata.name),
            default=NO_PRIORITY_CLASS,
        )
