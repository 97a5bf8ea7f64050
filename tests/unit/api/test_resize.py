"""A pod record counts the requests that the scheduler counts during an in-place resize."""

import pytest

from tests.support.admission import transform_for_cache
from webhook.sandbox import builders

INFEASIBLE = [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]


def build_template(desired, allocated=None, actual=None, conditions=()):
    pod = builders.build_pod("pod", "shop", builders.build_container(requests={"cpu": desired}))
    status = {"name": "app", "allocatedResources": {"cpu": allocated}, "resources": {"requests": {"cpu": actual}}}
    pod["status"] = {"containerStatuses": [status] if allocated else [], "conditions": conditions}
    return transform_for_cache(pod).template


@pytest.mark.parametrize(
    ("arguments", "expected_millis"),
    [
        (["500m", "2", "2"], 2000),
        (["500m", "500m", "2"], 2000),
        (["3", "2", "2"], 3000),
        (["64", "2", "2", INFEASIBLE], 2000),
    ],
    ids=["shrinking", "shrink-allocated", "growing", "infeasible"],
)
def test_template_counts_status_requests_during_resize(arguments, expected_millis):
    assert build_template(*arguments).get_requests() == {"cpu": expected_millis}


def test_pod_shares_template_with_pending_pod_when_no_resize_is_in_progress():
    assert build_template("1", "1", "1") is build_template("1")
