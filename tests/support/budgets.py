"""PodDisruptionBudget cases, shared by the test of `check` and the test of the real disruption controller."""

from webhook.sandbox import builders

# The spec of a budget, the replica count of its workload, and whether it denies every eviction.
BUDGET_CASES = [
    ({"minAvailable": 1}, 1, True),
    ({"minAvailable": 1}, 2, False),
    ({"minAvailable": "67%"}, 3, True),
    ({"minAvailable": "66%"}, 3, False),
    ({"maxUnavailable": 0}, 2, True),
    ({"maxUnavailable": "0%"}, 2, True),
    ({"maxUnavailable": "1%"}, 1, False),
    ({}, 2, True),
]


def build_budget(name, namespace, app=None, **spec):
    """Return a budget for the pods of `builders.build_workload` with the name `app`, by default `name`."""
    spec = {"selector": {"matchLabels": {"app": app or name}}} | spec
    return builders.build_manifest("PodDisruptionBudget", name, namespace, spec=spec)
