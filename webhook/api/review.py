"""An AdmissionReview v1 request."""

from typing import Generic, Literal, TypeVar

import msgspec

from webhook.api.meta import FrozenPartialStruct, PartialStruct

T = TypeVar("T")


class GroupKind(FrozenPartialStruct, frozen=True):
    group: str = ""
    kind: str = ""


POD_GROUP_KIND = GroupKind(kind="Pod")


class UserInfo(FrozenPartialStruct, frozen=True):
    username: str = ""
    groups: tuple[str, ...] = ()


class AdmissionRequest(PartialStruct, Generic[T]):
    uid: str
    object: T
    kind: GroupKind = POD_GROUP_KIND
    namespace: str = ""
    name: str = ""
    operation: str = "CREATE"
    sub_resource: str = ""
    user_info: UserInfo = UserInfo()
    old_object: msgspec.Raw = msgspec.Raw(b"null")
    dry_run: bool = False


class AdmissionReview(PartialStruct, Generic[T]):
    api_version: Literal["admission.k8s.io/v1"]
    kind: Literal["AdmissionReview"]
    request: AdmissionRequest[T]
