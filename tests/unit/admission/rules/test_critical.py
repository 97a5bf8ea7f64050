import json
from pathlib import Path

import pytest

from tests.support.admission import run_admission
from webhook.sandbox import builders

# Recorded from a real kubelet.
REVIEW_PATH = Path(__file__).parents[3] / "fixtures/reviews/pod-mirror-from-kubelet.json"
REQUEST = json.loads(REVIEW_PATH.read_text())["request"]
NODE_USER = {"user": REQUEST["userInfo"]["username"], "groups": ["system:nodes"]}
CRITICAL = "system-node-critical"


def get_admitted_class(state=(), config=None, **user_info):
    result = run_admission(REQUEST["object"], state, config, namespace="shop", **(NODE_USER | user_info))
    return result.spec.get("priorityClassName")


def build_quota(namespace, hard, used):
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [CRITICAL]}]}
    spec, status = {"hard": hard, "scopeSelector": scope}, {"hard": hard, "used": used}
    return builders.build_manifest("ResourceQuota", "critical", namespace, spec=spec, status=status)


def test_mirror_pod_is_marked_only_when_its_node_sends_it():
    assert get_admitted_class() == CRITICAL
    assert get_admitted_class(user="system:node:another") is None
    assert get_admitted_class(groups=[]) is None


def test_mirror_pod_is_not_marked_when_disabled_or_in_observe_mode():
    assert get_admitted_class(config={"critical": {"mirrorPods": False}}) is None
    assert get_admitted_class(config={"mode": "observe"}) is None


@pytest.mark.parametrize(
    ("quotas", "expected"),
    [
        ([build_quota("shop", {"pods": "2"}, {"pods": "1"})], CRITICAL),
        ([build_quota("shop", {"pods": "2"}, {"pods": "2"})], None),
        ([build_quota("shop", {"limits.memory": "1Ti"}, {"limits.memory": "0"})], None),
        ([build_quota("kube-system", {"pods": "1G"}, {"pods": "9"})], None),
        ([build_quota(namespace, {"pods": "1G"}, {"pods": "9"}) for namespace in ("kube-system", "shop")], CRITICAL),
    ],
    ids=["headroom", "exhausted", "requires-limit", "required-but-missing", "required-and-present"],
)
def test_mirror_pod_is_not_marked_when_quota_could_deny_it(quotas, expected):
    assert get_admitted_class(quotas) == expected
