import itertools

import pytest

from tests.support.admission import (
    NAMESPACE,
    add_managed_fields,
    build_resolver,
    build_snapshot,
    run_admission,
    transform_for_cache,
)
from webhook.admission.unmutated_pods import find_unapplied_rules
from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import ZONE_LABEL
from webhook.placement.host_port_usage import HostPortUsage
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

STATE = [
    builders.build_priority_class("baseline", 1, globalDefault=True),
    builders.build_priority_class("standard", 100),
    builders.build_node("n1", {ZONE_LABEL: "a"}),
]
DEFAULT_CLASS_CONFIG = {"priority": {"default": "standard"}}
POOL_CONFIG = {"hosts": {"dedicated": [{"label": "pool", "value": "db", "namespaces": [NAMESPACE], "confine": True}]}}
IPS_CONFIG = {"hosts": {"ips": {"n1": ["192.0.2.1"]}}}
HOST_PORT_SPEC = {"containers": [build_container(ports=[{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}])]}


def select_app(app):
    return {"overrides": [{"podSelector": {"matchLabels": {"app": app}}, **DEFAULT_CLASS_CONFIG}]}


def build_stored_pod(kind, spec, config=None, state=STATE):
    """Return a scheduled pod that the Priority plugin admitted, and the webhook if `config` is not None."""
    pod = build_pod_from_manifest(builders.build_workload(kind, "web", NAMESPACE), NAMESPACE)
    pod = add_managed_fields(pod | {"spec": pod["spec"] | spec})
    pod["spec"] |= {"priorityClassName": "baseline", "priority": 1, "preemptionPolicy": "PreemptLowerPriority"}
    pod = pod if config is None else run_admission(pod, state, config).pod
    return pod | {"spec": pod["spec"] | {"nodeName": "n1"}}


def build_stored_template(*args):
    return transform_for_cache(build_stored_pod(*args)).template


@pytest.mark.parametrize(
    ("config", "kind", "spec", "expected"),
    [
        pytest.param({}, "Deployment", {}, set(), id="spread-only"),
        pytest.param(DEFAULT_CLASS_CONFIG, "Deployment", {}, {"priority"}, id="priority"),
        pytest.param(DEFAULT_CLASS_CONFIG, "Deployment", {"priorityClassName": "baseline"}, set(), id="explicit-class"),
        pytest.param(DEFAULT_CLASS_CONFIG | {"mode": "observe"}, "Deployment", {}, set(), id="observed"),
        pytest.param(DEFAULT_CLASS_CONFIG | {"exemptNamespaces": [NAMESPACE]}, "Deployment", {}, set(), id="exempt"),
        pytest.param({"limits": {"defaults": {"requests": {"cpu": "1"}}}}, "Job", {}, {"limits"}, id="resources"),
        pytest.param(POOL_CONFIG, "Deployment", {}, {"dedicated"}, id="pool"),
        pytest.param(POOL_CONFIG, "DaemonSet", {}, set(), id="pool-and-daemon-set"),
        pytest.param(select_app("web"), "Deployment", {}, {"priority"}, id="pod-selector"),
        pytest.param(select_app("db"), "Deployment", {}, set(), id="other-pod-selector"),
        pytest.param(IPS_CONFIG, "Deployment", HOST_PORT_SPEC, {"host-ports"}, id="host-ip"),
    ],
)
def test_find_unapplied_rules_returns_rules_that_would_mutate_pod(config, kind, spec, expected):
    snapshot, resolver = build_snapshot(*STATE, host_port_usage=None), build_resolver(**config)
    assert find_unapplied_rules(build_stored_template(kind, spec), snapshot, resolver) == expected
    assert find_unapplied_rules(build_stored_template(kind, spec, {}), build_snapshot(*STATE), resolver) == expected
    if expected:
        assert find_unapplied_rules(build_stored_template(kind, spec, config), snapshot, resolver) == set()


def test_find_unapplied_rules_returns_skipped_rule_when_other_rules_applied():
    pod = add_managed_fields(
        build_pod_from_manifest(builders.build_workload("Deployment", "web", NAMESPACE), NAMESPACE)
    )
    result = run_admission(pod, build_snapshot(*STATE).copy_without_kinds("PriorityClass"), DEFAULT_CLASS_CONFIG)
    assert "topologySpreadConstraints" in result.spec
    assert find_unapplied_rules(
        transform_for_cache(result.pod).template, build_snapshot(*STATE), build_resolver(**DEFAULT_CLASS_CONFIG)
    ) == {"priority"}


def test_find_unapplied_rules_returns_new_defaults_when_pod_got_spread():
    pod = build_stored_pod("Deployment", {}, {})
    assert pod["metadata"]["annotations"][APPLIED_ANNOTATION].startswith("spread")
    snapshot = build_snapshot(*STATE, builders.build_limit_range("sizes", NAMESPACE, default={"cpu": "1"}))
    rules = find_unapplied_rules(transform_for_cache(pod).template, snapshot, build_resolver(**DEFAULT_CLASS_CONFIG))
    assert rules == {"priority", "limits"}


def test_find_unapplied_rules_is_empty_when_pod_has_class_of_earlier_default():
    template = build_stored_template("Deployment", {}, DEFAULT_CLASS_CONFIG)
    snapshot = build_snapshot(*STATE, builders.build_priority_class("gold", 1000))
    assert find_unapplied_rules(template, snapshot, build_resolver(priority={"default": "gold"})) == set()


def test_find_unapplied_rules_is_empty_for_every_admitted_pod():
    def build_quota(**spec):
        return builders.build_manifest("ResourceQuota", "quota", NAMESPACE, spec=spec)

    required_terms = {"nodeSelectorTerms": [{}, {"matchExpressions": [{"key": ZONE_LABEL, "operator": "Exists"}]}]}
    declared_ip_port = {"containerPort": 80, "hostPort": 80, "protocol": "TCP", "hostIP": "192.0.2.1"}
    specs = [
        {},
        HOST_PORT_SPEC,
        HOST_PORT_SPEC
        | {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required_terms}}},
        {"containers": [build_container(ports=[declared_ip_port])]},
        {"containers": [build_container(requests={"cpu": "700m"})]},
        {"tolerations": [{"operator": "Exists"}]},
        {"volumes": [{"name": "cache", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]},
    ]
    namespace_objects = [
        [],
        [builders.build_limit_range("sizes", NAMESPACE, default={"cpu": "500m"})],
        [build_quota(hard={"pods": "5"}, scopes=["NotBestEffort"])],
        [build_quota(hard={"requests.ephemeral-storage": "1Gi"})],
    ]
    pools = [*POOL_CONFIG["hosts"]["dedicated"], {"label": "gpu", "value": "true", "namespaces": ["other"]}]
    config = DEFAULT_CLASS_CONFIG | {
        "hosts": IPS_CONFIG["hosts"] | {"dedicated": pools},
        "limits": {"defaults": {"requests": {"cpu": "50m", "ephemeral-storage": "1Mi"}, "limits": {"memory": "1Gi"}}},
    }
    node, applied_entries = builders.build_node("n1", {ZONE_LABEL: "a", "pool": "db"}), set()
    for spec, objects, stand_in in itertools.product(specs, namespace_objects, (False, True)):
        state, settings = [*STATE, node, *objects], config | {"standIn": stand_in}
        pod = build_stored_pod("Deployment", spec, settings, state)
        applied_entries.update(pod["metadata"]["annotations"][APPLIED_ANNOTATION].split("; "))
        snapshot, record = build_snapshot(*state), transform_for_cache(pod)
        snapshot.host_port_usage.add_pod(record)
        assert find_unapplied_rules(record.template, snapshot, build_resolver(**settings)) == set(), (spec, objects)
    assert applied_entries >= {
        "host-ports: hosts.ips",
        "dedicated: hosts.dedicated[0]",
        "dedicated: hosts.dedicated[1]",
        "limits: limits.repair",
        "limits: limits.defaults",
    }


@pytest.mark.parametrize(("other_nodes", "expected"), [([], {"host-ports"}), (["n2"], set())])
def test_find_unapplied_rules_omits_host_ip_when_successor_would_be_admitted_without_one(other_nodes, expected):
    record, port_usage = transform_for_cache(build_stored_pod("Deployment", HOST_PORT_SPEC, {})), HostPortUsage()
    port_usage.add_pod(record)
    snapshot = build_snapshot(*STATE, *map(builders.build_node, other_nodes), host_port_usage=port_usage)
    assert find_unapplied_rules(record.template, snapshot, build_resolver(**IPS_CONFIG)) == expected


def test_find_unapplied_rules_is_empty_when_pod_lost_authorization_for_pool():
    [pool] = POOL_CONFIG["hosts"]["dedicated"]
    resolver = build_resolver(hosts={"dedicated": [pool | {"namespaces": ["elsewhere"]}]})
    template = build_stored_template("Deployment", {}, POOL_CONFIG)
    assert find_unapplied_rules(template, build_snapshot(*STATE), resolver) == set()
