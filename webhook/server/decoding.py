"""Decodes an HTTP request body into a typed AdmissionRequest."""

from typing import Any

import msgspec
from msgspec.structs import replace

from webhook.api.core import ConfigMap
from webhook.api.limit_range import LimitRange
from webhook.api.meta import Manifest
from webhook.api.pod import Pod
from webhook.api.pod_templates import TEMPLATE_PATHS
from webhook.api.priority import PriorityClass
from webhook.api.review import POD_GROUP_KIND, AdmissionRequest, AdmissionReview, GroupKind
from webhook.api.volumes import PersistentVolumeClaim


class BadReviewError(Exception):
    """The body is not an acceptable AdmissionReview. `status` is the HTTP status; the message never quotes the body."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


_decode_pod_review = msgspec.json.Decoder(AdmissionReview[Pod]).decode
_decode_envelope = msgspec.json.Decoder(AdmissionReview[msgspec.Raw]).decode
_OBJECT_DECODERS: dict[GroupKind, msgspec.json.Decoder[Any]] = {
    GroupKind("", "LimitRange"): msgspec.json.Decoder(LimitRange),
    GroupKind("", "PersistentVolumeClaim"): msgspec.json.Decoder(PersistentVolumeClaim),
    GroupKind("", "ConfigMap"): msgspec.json.Decoder(ConfigMap),
    GroupKind("scheduling.k8s.io", "PriorityClass"): msgspec.json.Decoder(PriorityClass),
    **{GroupKind(*group_kind): msgspec.json.Decoder(Manifest) for group_kind in TEMPLATE_PATHS},
}


def decode_request(body: bytes | bytearray) -> AdmissionRequest[Any]:
    """Return the request in `body`, or raise BadReviewError.

    Its `object` stays `msgspec.Raw` if the kind is not handled, or if the object does not match the kind's schema.
    """
    try:
        return _decode_by_kind(body)
    except RecursionError:
        raise BadReviewError("the body is nested too deeply") from None
    except msgspec.ValidationError as error:
        json_path = str(error).partition(" - at ")[2]
        raise BadReviewError(f"the body is not an AdmissionReview v1 request {json_path}".rstrip()) from None
    except (msgspec.DecodeError, UnicodeError):
        raise BadReviewError("the body is not JSON") from None


def _decode_by_kind(body: bytes | bytearray) -> AdmissionRequest[Any]:
    try:
        # Fast path: nearly every review is for a pod, which takes a single decoding pass.
        request: AdmissionRequest[Any] = _decode_pod_review(body).request
        if request.kind == POD_GROUP_KIND:
            return request
    except msgspec.ValidationError:
        pass
    request = _decode_envelope(body).request
    if decoder := _OBJECT_DECODERS.get(request.kind):
        try:
            return replace(request, object=decoder.decode(request.object))
        except msgspec.ValidationError:
            pass
    return request
