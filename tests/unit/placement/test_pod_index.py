import pytest
from msgspec.structs import replace

from tests.support.admission import NAMESPACE
from tests.support.placement import build_affinity, build_hard_constraint, build_workload_on_nodes
from webhook.api.selectors import ZONE_LABEL
from webhook.api.store import Store
from webhook.placement.hard_rules import HardRule, HardRuleKind, parse_hard_rules
from webhook.placement.pod_index import PodIndex

[WEB_POD] = build_workload_on_nodes("a11", **build_affinity("podAntiAffinity", ZONE_LABEL, app="db")).pods
[DB_POD] = build_workload_on_nodes("b11", name="db", labels={"tier": "data"}).pods


@pytest.fixture
def store():
    store = Store()
    for pod in (WEB_POD, DB_POD):
        store.put((NAMESPACE, pod.name), pod)
    return store


@pytest.fixture
def index(store):
    return PodIndex(store, {NAMESPACE: {"team": "shop"}})


def find_names(index, selector, namespaces=(NAMESPACE,), namespace_selector=None):
    rule = HardRule(HardRuleKind.ANTI_AFFINITY, ZONE_LABEL, selector, namespaces, namespace_selector)
    return sorted(pod.name for pod in index.find_selected_pods(rule))


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({}, ["db-0", "web-0"]),
        ({"matchLabels": {"app": "db", "tier": "data"}}, ["db-0"]),
        ({"matchLabels": {"app": "web", "tier": "data"}}, []),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["db", "web", "db"]}]}, ["db-0", "web-0"]),
        ({"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}, ["web-0"]),
    ],
)
def test_find_selected_pods_applies_selector(index, selector, expected):
    assert find_names(index, selector) == expected


def test_find_selected_pods_applies_namespaces_and_namespace_selector(index):
    assert find_names(index, {}, ("other",)) == []
    assert find_names(index, {}, (), {"matchLabels": {"team": "other"}}) == []
    assert find_names(index, {}, (), {"matchLabels": {"team": "shop"}}) == ["db-0", "web-0"]


def test_index_follows_pod_events(index, store):
    assert [group.labels["app"] for _, group in index.find_rules_selecting(NAMESPACE, {"app": "db"})] == ["web"]
    assert find_names(index, {}) == ["db-0", "web-0"]
    for name, pod in (("web-0", None), ("db-1", replace(DB_POD, name="db-1"))):
        index.handle_pod_event(store.put((NAMESPACE, name), pod), pod)
    assert find_names(index, {}) == ["db-0", "db-1"]
    assert list(index.find_rules_selecting(NAMESPACE, {"app": "db"})) == []


def test_index_follows_template_change_when_event_is_applied_twice(index):
    def list_rule_holders():
        return [name for _, group in index.find_rules_selecting(NAMESPACE, {"app": "db"}) for name in group.pods]

    assert (list_rule_holders(), find_names(index, {"matchLabels": {"app": "web"}})) == (["web-0"], ["web-0"])
    for _ in range(2):
        index.handle_pod_event(WEB_POD, replace(WEB_POD, template=DB_POD.template))
        index.handle_pod_event(DB_POD, replace(DB_POD, template=WEB_POD.template))
    assert (list_rule_holders(), find_names(index, {"matchLabels": {"app": "web"}})) == (["db-0"], ["db-0"])


@pytest.mark.parametrize(
    "spec",
    [
        build_affinity("podAffinity", ZONE_LABEL, app="db"),
        build_affinity("podAntiAffinity", ZONE_LABEL, app="db"),
        build_hard_constraint(ZONE_LABEL, {"app": "db"}),
    ],
)
def test_find_rules_selecting_decodes_only_templates_with_hard_rules(spec, monkeypatch):
    store, [pod] = Store(), build_workload_on_nodes("a11", **spec).pods
    for member in (pod, DB_POD):
        store.put((NAMESPACE, member.name), member)
    monkeypatch.setattr(DB_POD.template, "_compressed", None)
    [(_, group)] = PodIndex(store, {}).find_rules_selecting(NAMESPACE, {"app": "db"})
    assert list(group.pods) == ["web-0"]


def test_parse_hard_rules_merges_match_label_keys_and_omits_soft_constraints():
    hard = {
        "topologyKey": ZONE_LABEL,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }
    constraints = [hard | {"matchLabelKeys": ["release", "absent"]}, hard | {"whenUnsatisfiable": "ScheduleAnyway"}]
    [pod] = build_workload_on_nodes("a11", labels={"release": "7"}, topologySpreadConstraints=constraints).pods
    [rule] = parse_hard_rules(pod.template.decode_pod())
    assert rule.selector == {"matchLabels": {"app": "web", "release": "7"}}
