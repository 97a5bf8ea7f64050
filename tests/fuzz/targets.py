"""Fuzz targets. Each checks an invariant for arbitrary bytes, and raises if it is violated."""

import json
from pathlib import Path

from tests.support.admission import build_resolver, build_snapshot
from webhook.admission.pods import mutate_pod, validate_pod
from webhook.api import quantity
from webhook.api.pod import Pod
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.config import ConfigError, parse_config
from webhook.install.admission_policy import build_admission_policy_objects
from webhook.policy.resolver import PolicyResolver
from webhook.sandbox import builders
from webhook.server import encoding
from webhook.server.decoding import BadReviewError, decode_request
from webhook.server.request_limits import check_request_limits

REPOSITORY_ROOT = Path(__file__).parents[2]
REVIEW_FILES = sorted((REPOSITORY_ROOT / "tests/fixtures/reviews").glob("*.json"))
_NAMESPACES = {json.loads(path.read_text())["request"]["namespace"] for path in REVIEW_FILES}
_SNAPSHOT = build_snapshot(
    builders.build_priority_class("high", 1000),
    builders.build_node("n1", {ZONE_LABEL: "a"}),
    builders.build_node("n2", {ZONE_LABEL: "b"}),
    *(
        builders.build_limit_range("team", namespace, max={"cpu": "1"}, min={"memory": "1Mi"})
        for namespace in _NAMESPACES
    ),
)
_RESOLVER = build_resolver(standIn=True, priority={"default": "high", "allowed": ["high"]})


def fuzz_review(data):
    """Check that a request body is either rejected with BadReviewError or produces a response."""
    for phase in (mutate_pod, validate_pod):
        try:
            request = decode_request(check_request_limits(data))
        except BadReviewError:
            return
        if type(request.object) is Pod:
            encoding.encode_response(request.uid, phase(request, _SNAPSHOT, _RESOLVER))


def fuzz_quantity(data):
    """Check that the input is either rejected with QuantityError or has the same value in canonical form."""
    text = data.decode(errors="replace")
    try:
        amount = quantity.parse_millis(text)
    except quantity.QuantityError:
        return
    assert quantity.parse_millis(quantity.canonicalize_quantity(text)) == amount


def fuzz_config(data):
    """Check that the input is either rejected with a printable message or is a config that the server can load."""
    try:
        config = parse_config(data.decode(errors="replace"))
    except ConfigError as error:
        error_message = str(error)
    else:
        build_admission_policy_objects(PolicyResolver(config), _SNAPSHOT.priority_classes)
        return
    assert all(line.isprintable() for line in error_message.split("\n"))


# By name: the target, and a function that returns its seed inputs.
TARGETS = {
    "review": (fuzz_review, lambda: map(Path.read_bytes, REVIEW_FILES)),
    "quantity": (fuzz_quantity, lambda: b"250m 1.5Gi 12e-1 -1E 9Ei +.5k 0.0000000001".split()),
    "config": (
        fuzz_config,
        lambda: map(Path.read_bytes, sorted((REPOSITORY_ROOT / "manifests/examples").glob("*.yaml"))),
    ),
}
