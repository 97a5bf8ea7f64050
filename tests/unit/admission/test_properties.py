"""Properties that hold for every pod with all rules enabled."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import strategies
from tests.support.admission import NAMESPACE, build_snapshot, run_admission
from tests.support.strategies import POOL_LABEL, UNKNOWN_FIELD
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox import builders

STATE = build_snapshot(
    builders.build_priority_class("high", 1000),
    builders.build_priority_class("standard", 10, preemptionPolicy="Never"),
    builders.build_limit_range("a", NAMESPACE, default={"cpu": "500m", "example.com/a~b": "2"}, max={"cpu": "4"}),
    builders.build_limit_range("b", NAMESPACE, max={"cpu": "1"}),
    builders.build_node("n1", {ZONE_LABEL: "1"}),
    builders.build_node(
        "n2", {ZONE_LABEL: "2", POOL_LABEL: "db"}, taints=[{"key": POOL_LABEL, "value": "db", "effect": "NoSchedule"}]
    ),
)
CONFIG = {
    "priority": {"default": "standard"},
    "limits": {"defaults": {"requests": {"memory": "32Mi"}, "limits": {"memory": "1Gi"}}},
    "hosts": {
        "dedicated": [{"label": POOL_LABEL, "value": "db", "requirePodLabels": {"tier": "db"}, "confine": True}],
        "ips": {"n1": ["192.0.2.1", "192.0.2.2"], "n2": ["2001:db8::1"]},
    },
}


def iter_unknown_fields(value, path=""):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        if key == UNKNOWN_FIELD:
            yield path, item
        else:
            yield from iter_unknown_fields(item, f"{path}/{key}")


def test_patch_applies_preserves_unknown_fields_and_is_idempotent():
    rule_counts = Counter()

    @settings(max_examples=400)
    @given(strategies.pods(), st.booleans())
    def check_pod(pod, replaces_plugins):
        config = CONFIG | {"standIn": replaces_plugins}
        result = run_admission(pod, STATE, config)
        assert dict(iter_unknown_fields(result.pod)) == dict(iter_unknown_fields(pod))
        assert run_admission(result.pod, STATE, config, uid="another").decision.patch == []
        rule_counts.update({change.reason.rule for change in result.decision.changes})

    check_pod()
    assert min(rule_counts[rule] for rule in ("priority", "limits", "dedicated", "host-ports", "spread")) >= 5, (
        rule_counts
    )


@given(strategies.pods())
def test_observe_mode_never_mutates_denies_or_reserves(pod):
    decision = run_admission(pod, STATE, CONFIG | {"mode": "observe"}).decision
    assert (decision.allowed, decision.patch, decision.port_reservation) == (True, [], None)
    assert decision.suppressed_changes == run_admission(pod, STATE, CONFIG).decision.changes
