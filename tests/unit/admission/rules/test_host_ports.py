import pytest

from tests.support.admission import (
    NAMESPACE,
    add_managed_fields,
    build_resolver,
    build_snapshot,
    run_admission,
    transform_for_cache,
)
from webhook.admission.prediction import predict_admission
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.placement.host_ports import HostPortAddress
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
POOL = {"label": "pool", "value": "db", "requirePodLabels": {"tier": "db"}}
TAINT = {"key": "pool", "value": "db", "effect": "NoSchedule"}
EXCLUDE_POOL = {"key": "pool", "operator": "NotIn", "values": ["db"]}
TOLERATE_ALL = [{"operator": "Exists"}]
IPS = {"hosts": {"ips": {"n1": ["192.0.2.1", "192.0.2.2"], "n2": ["192.0.2.3"]}}}
LISTED_NODES = [builders.build_node("n1", {"name": "n1"}), builders.build_node("n2", {"name": "n2"})]


def build_pod(*containers, **spec):
    return add_managed_fields(builders.build_pod("pod", NAMESPACE, *containers, **spec))


def get_required_terms(result):
    return result.spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {}).get("nodeSelectorTerms")


def build_pool_config(**entry):
    return {"hosts": {"dedicated": [POOL | entry]}}


def build_port_container(*ports, name="app", **fields):
    overrides = (port if isinstance(port, dict) else {"hostPort": port} for port in ports)
    container_ports = [{"containerPort": 80, "protocol": "TCP"} | override for override in overrides]
    return build_container(name, ports=container_ports, **fields)


def build_usage_snapshot(*running_pods, nodes=LISTED_NODES):
    snapshot = build_snapshot(*nodes)
    for pod in running_pods:
        snapshot.host_port_usage.add_pod(transform_for_cache(pod))
    return snapshot


def build_holder_pod(node, ip, port=80, **spec):
    return builders.build_pod(
        "holder", NAMESPACE, build_port_container({"hostPort": port, "hostIP": ip}), nodeName=node, **spec
    )


def get_host_ips(result):
    return [port.get("hostIP") for container in result.spec["containers"] for port in container["ports"]]


def test_pool_exclusion_is_added_to_every_nonempty_term():
    zone = {"key": "zone", "operator": "Exists"}
    declared_terms = [{"matchExpressions": [zone]}, {}, {"matchFields": [zone]}]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": declared_terms}}}
    assert get_required_terms(
        run_admission(build_pod(tolerations=TOLERATE_ALL, affinity=affinity), [], build_pool_config())
    ) == [
        {"matchExpressions": [zone, EXCLUDE_POOL]},
        {},
        {"matchFields": [zone], "matchExpressions": [EXCLUDE_POOL]},
    ]


def test_authorized_pod_gets_toleration_and_affinity_when_confined():
    unconfined, confined = (
        run_admission(build_pod(labels={"tier": "db"}), [], build_pool_config(confine=confine))
        for confine in (False, True)
    )
    assert unconfined.spec["tolerations"] == confined.spec["tolerations"] == [TAINT | {"operator": "Equal"}]
    assert (get_required_terms(unconfined), get_required_terms(confined)) == (
        None,
        [{"matchExpressions": [EXCLUDE_POOL | {"operator": "In"}]}],
    )
    assert (
        "tolerations"
        not in run_admission(build_pod(labels={"tier": "db"}), [], build_pool_config(namespaces=["other"])).spec
    )


def test_node_name_is_denied_for_pool_node_and_excluded_for_unknown_node():
    node = builders.build_node("db", {"pool": "db"}, taints=[TAINT])
    known_node_result = run_admission(build_pod(nodeName="db"), [node], build_pool_config())
    assert (get_required_terms(known_node_result), known_node_result.ids) == (None, ["dedicated/not-entitled"])
    unknown_node_result = run_admission(build_pod(nodeName="db"), [], build_pool_config())
    assert (get_required_terms(unknown_node_result), unknown_node_result.ids) == (
        [{"matchExpressions": [EXCLUDE_POOL]}],
        [],
    )


def test_unauthorized_pod_gets_warning_when_it_selects_pool():
    assert run_admission(build_pod(nodeSelector={"pool": "db"}), [], build_pool_config()).ids == [
        "dedicated/stays-pending"
    ]


def test_authorized_daemon_set_gets_warning_with_missing_toleration():
    daemon_pod = build_pod_from_manifest(
        builders.build_workload("DaemonSet", "agent", NAMESPACE, labels={"tier": "db"}), NAMESPACE
    )
    decision = predict_admission(daemon_pod, build_snapshot(), build_resolver(**build_pool_config())).decision
    assert decision.findings[0].message.endswith('toleration {key: pool, value: "db", effect: NoSchedule}')
    assert decision.allowed
    assert "dedicated" not in {change.reason.rule for change in decision.changes}


def test_node_fit_warning_uses_host_limit():
    config = {"hosts": {"limits": [{"nodeSelector": {}, "cpu": "2"}]}}
    assert run_admission(build_pod(build_container(requests={"cpu": "2"})), LISTED_NODES, config).ids == []
    [message] = run_admission(build_pod(build_container(requests={"cpu": "3"})), LISTED_NODES, config).messages
    assert message.endswith("(cpu 3); lower them or raise hosts.limits")


def test_ports_of_pod_share_one_ip_on_which_all_are_free():
    state = build_usage_snapshot(build_holder_pod("n1", "192.0.2.1", 443), build_holder_pod("n2", "192.0.2.3", 80))
    result = run_admission(build_pod(build_port_container(80, 0), build_port_container(443, name="tls")), state, IPS)
    assert get_host_ips(result) == ["192.0.2.2", None, "192.0.2.2"]
    assert get_required_terms(result) == [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    ]
    assert result.decision.port_reservation.addresses == (
        HostPortAddress("192.0.2.2", "TCP", 80),
        HostPortAddress("192.0.2.2", "TCP", 443),
    )


def test_ports_with_different_protocols_do_not_conflict():
    state = build_usage_snapshot(build_holder_pod("n1", ""), build_holder_pod("n2", ""))
    assert get_host_ips(
        run_admission(build_pod(build_port_container({"hostPort": 80, "protocol": "UDP"})), state, IPS)
    ) == ["192.0.2.1"]


@pytest.mark.parametrize(
    "blocking_pod",
    [
        build_holder_pod("n1", ""),
        build_holder_pod("n1", "0.0.0.0"),
        build_holder_pod("n1", "192.0.2.1", hostNetwork=True),
    ],
)
def test_wildcard_host_ip_blocks_all_ips_of_node(blocking_pod):
    result = run_admission(
        build_pod(build_port_container(80)),
        build_usage_snapshot(blocking_pod, build_holder_pod("n2", "192.0.2.3")),
        IPS,
    )
    assert (result.decision.allowed, result.decision.patch) == (False, [])
    assert result.messages == [
        "no IP is free for host port 80/TCP on any node that the pod may run on (in use: n2 1 of 1, n1 2 of 2); "
        "free one, or add an IP to hosts.ips"
    ]


def test_pod_is_skipped_when_all_ips_are_used_and_unlisted_node_is_feasible():
    state = build_usage_snapshot(
        build_holder_pod("n1", ""), build_holder_pod("n2", ""), nodes=[*LISTED_NODES, builders.build_node("n3")]
    )
    assert (
        get_host_ips(result := run_admission(build_pod(build_port_container(80)), state, IPS)),
        result.decision.allowed,
    ) == ([None], True)
    assert not run_admission(
        build_pod(build_port_container(80), nodeSelector={"name": "n1"}), state, IPS
    ).decision.allowed


def test_allocation_selects_ready_feasible_node_with_capacity():
    unready_node = LISTED_NODES[0] | {"status": LISTED_NODES[0]["status"] | {"conditions": []}}
    load_pod = builders.build_pod("load", NAMESPACE, build_container(requests={"cpu": "7500m"}), nodeName="n1")
    container = build_port_container(80, requests={"cpu": "1"})
    assert get_host_ips(run_admission(build_pod(container), LISTED_NODES, IPS)) == ["192.0.2.1"]
    for state, spec in (
        ([unready_node, LISTED_NODES[1]], {}),
        ([builders.build_node("n1", taints=[TAINT]), LISTED_NODES[1]], {}),
        ([builders.build_node("n1", cpu="500m"), LISTED_NODES[1]], {}),
        (build_usage_snapshot(load_pod), {}),
        (LISTED_NODES, {"nodeSelector": {"name": "n2"}}),
        (LISTED_NODES, {"nodeName": "n2"}),
    ):
        assert get_host_ips(run_admission(build_pod(container, **spec), state, IPS)) == ["192.0.2.3"]


def test_allocation_avoids_node_with_latest_scheduling_failure():
    state = build_usage_snapshot()
    for failed_node, expected in (("n1", "192.0.2.3"), ("n2", "192.0.2.1")):
        state.host_port_usage.record_scheduling_failure(f"{NAMESPACE}/pod", failed_node)
        assert get_host_ips(run_admission(build_pod(build_port_container(80)), state, IPS)) == [expected]


def test_declared_ip_is_pinned_and_reserved_or_denied_when_in_use():
    pod = build_pod(build_port_container({"hostPort": 80, "hostIP": "192.0.2.3"}, 443))
    result = run_admission(pod, LISTED_NODES, IPS)
    assert (get_host_ips(result), get_required_terms(result)[0]["matchFields"][0]["values"]) == (
        ["192.0.2.3"] * 2,
        ["n2"],
    )
    assert len(result.decision.port_reservation.addresses) == 2
    assert not run_admission(pod, build_usage_snapshot(build_holder_pod("n2", "192.0.2.3")), IPS).decision.allowed


@pytest.mark.parametrize(
    "pod",
    [
        build_pod(build_port_container(80), hostNetwork=True),
        build_pod(build_port_container({"hostPort": 80, "hostIP": "127.0.0.1"})),
        build_pod(build_port_container(80), nodeSelector={"name": "unlisted"}),
        build_pod(build_port_container(70000)),
        build_pod(build_port_container(*range(1, 34))),
        build_pod_from_manifest(
            builders.build_workload("DaemonSet", "agent", NAMESPACE, build_port_container(80)), NAMESPACE
        ),
    ],
    ids=["host-network", "unlisted-ip", "no-listed-node", "invalid", "too-many", "daemon-set"],
)
def test_ineligible_pod_is_skipped(pod):
    result = run_admission(pod, LISTED_NODES, IPS)
    assert (result.decision.allowed, result.decision.port_reservation, get_required_terms(result)) == (True, None, None)


def test_rule_is_skipped_when_port_usage_is_unavailable():
    snapshot = build_snapshot(*LISTED_NODES, host_port_usage=None)
    assert run_admission(build_pod(build_port_container(80)), snapshot, IPS).decision.skipped_rules == {"host-ports"}
