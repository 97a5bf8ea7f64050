"""The metadata types and base structs that all API objects share."""

import sys
from typing import Any, NamedTuple

import msgspec

Manifest = dict[str, Any]
Labels = dict[str, str]


class PartialStruct(msgspec.Struct, rename="camel", gc=False, omit_defaults=True):
    """Declares only the fields of an API type that Podwright reads. Other fields are skipped while decoding."""


class FrozenPartialStruct(msgspec.Struct, rename="camel", gc=False, omit_defaults=True, frozen=True):
    """An immutable `PartialStruct`, which can be hashed or shared as a default value."""


class ObjectMeta(PartialStruct):
    name: str = ""
    namespace: str = ""
    labels: Labels = {}
    resource_version: str = ""
    uid: str = ""


class ApiObject(PartialStruct):
    metadata: ObjectMeta


class ObjectRef(NamedTuple):
    """Identifies one object. A kind that is not built in includes its group, as in `Rollout.argoproj.io`."""

    kind: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}".strip()


class OwnerReference(PartialStruct):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    controller: bool = False

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def to_object_ref(self, namespace: str) -> ObjectRef:
        is_built_in = self.api_version in ("v1", "apps/v1", "batch/v1")
        return ObjectRef(sys.intern(self.kind if is_built_in else f"{self.kind}.{self.group}"), namespace, self.name)


def find_controller_reference(owners: tuple[OwnerReference, ...]) -> OwnerReference | None:
    for owner in owners:
        if owner.controller:
            return owner
    return None
