"""Finds a PodDisruptionBudget that forbids an evacuation, which cannot start with a dry run of the eviction."""

from collections.abc import Iterable

from webhook.api.meta import Labels, Manifest
from webhook.api.selectors import matches_label_selector
from webhook.formatting import format_list, quote_text


def find_budget_skip_reason(budgets: Iterable[Manifest], labels: Labels, *, surge: bool) -> str | None:
    """Return why `budgets` deny the eviction of a pod with `labels` even if all their pods are ready, or None.

    With `surge`, a standby counts as one more ready pod, except for a budget that is meant to allow no disruption.
    """
    budgets = [
        budget
        for budget in budgets
        if "selector" in budget["spec"] and matches_label_selector(budget["spec"]["selector"], labels)
    ]
    names = format_list(quote_text(budget["metadata"]["name"]) for budget in budgets)
    if len(budgets) > 1:
        return f"several PodDisruptionBudgets select its pods ({names}), so the API server denies every eviction"
    if budgets and _allows_no_disruption(budgets[0], surge=surge):
        return f"PodDisruptionBudget {names} allows no disruption"
    return None


def _allows_no_disruption(budget: Manifest, *, surge: bool) -> bool:
    spec, status = budget["spec"], budget.get("status", {})
    if spec.get("maxUnavailable") in (0, "0%") or spec.get("minAvailable") == "100%":
        return True
    if spec.keys().isdisjoint(("maxUnavailable", "minAvailable")):
        return True  # The disruption controller then expects no pods, and allows no eviction.
    return bool(status.get("desiredHealthy", 0) - surge >= status.get("expectedPods", 0) > 0)
