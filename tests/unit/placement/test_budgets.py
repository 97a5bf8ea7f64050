import pytest

from tests.support.budgets import build_budget
from webhook.placement.budgets import find_budget_skip_reason


@pytest.mark.parametrize(
    ("min_available", "pod_count", "surge", "is_skipped"),
    [(3, 3, True, False), (3, 3, False, True), (4, 3, True, True), (2, 3, False, False), (3, 0, False, False)],
)
def test_find_budget_skip_reason_counts_standby_as_ready_pod(min_available, pod_count, surge, is_skipped):
    status = {"desiredHealthy": min_available, "expectedPods": pod_count}
    budget = build_budget("web", "shop", minAvailable=min_available) | {"status": status}
    assert bool(find_budget_skip_reason([budget], {"app": "web"}, surge=surge)) is is_skipped
    assert find_budget_skip_reason([budget], {"app": "other"}, surge=surge) is None


def test_find_budget_skip_reason_names_budget_without_limit():
    assert "allows no disruption" in find_budget_skip_reason([build_budget("web", "shop")], {"app": "web"}, surge=True)


def test_find_budget_skip_reason_names_overlapping_budgets():
    budgets = [build_budget(name, "shop", "web", maxUnavailable=1) for name in ("first", "second")]
    assert find_budget_skip_reason(budgets[:1], {"app": "web"}, surge=True) is None
    assert '("first", "second")' in find_budget_skip_reason(budgets, {"app": "web"}, surge=True)
