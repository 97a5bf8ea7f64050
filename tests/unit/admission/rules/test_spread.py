import pytest

from tests.support.admission import NAMESPACE, add_managed_fields, build_snapshot, run_admission
from webhook.api.meta import ObjectRef
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL

NODES = [
    builders.build_node("n1", {ZONE_LABEL: "a", RACK_LABEL: "1"}),
    builders.build_node("n2", {ZONE_LABEL: "b", RACK_LABEL: "2"}),
]
BY_RACK = {"spread": {"levels": [{"topologyKey": RACK_LABEL}]}}
HARD = {"spread": {"levels": [{"topologyKey": ZONE_LABEL, "whenUnsatisfiable": "DoNotSchedule"}]}}


PREFERS_ZONE_A = {
    "weight": 1,
    "preference": {"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": ["a"]}]},
}


def build_node_affinity(key):
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def build_replica(kind="Deployment", **fields):
    return add_managed_fields(
        build_pod_from_manifest(builders.build_workload(kind, "web", NAMESPACE, **fields), NAMESPACE)
    )


def get_constraints(pod, nodes=NODES, config=None):
    return run_admission(pod, nodes, config).spec.get("topologySpreadConstraints", [])


def get_topology_keys(pod, nodes=NODES, config=None):
    return [constraint["topologyKey"] for constraint in get_constraints(pod, nodes, config)]


def get_match_labels(pod, config=None):
    return get_constraints(pod, NODES, config)[0]["labelSelector"]["matchLabels"]


def test_deployment_selector_uses_revision_hash_and_no_mutable_labels():
    pod = build_replica(labels={"role": "canary"})
    assert get_match_labels(pod) == {"app": "web", "pod-template-hash": pod["metadata"]["labels"]["pod-template-hash"]}


def test_argo_rollout_selector_uses_rollout_hash():
    rollout = builders.build_workload("Deployment", "web", NAMESPACE)
    rollout |= {"apiVersion": "argoproj.io/v1", "kind": "Rollout"}
    pod = add_managed_fields(build_pod_from_manifest(rollout, NAMESPACE))
    assert set(get_match_labels(pod)) == {"app", "rollouts-pod-template-hash"}


@pytest.mark.parametrize("kind", ["StatefulSet", "ReplicaSet", "ReplicationController"])
def test_owner_selector_is_used_when_pod_has_no_revision_hash(kind):
    pod, owner = build_replica(kind, labels={"release": "2"}), builders.build_workload(kind, "web", NAMESPACE)
    assert get_constraints(pod, [*NODES, owner])[0]["labelSelector"] == {"matchLabels": {"app": "web"}}


def test_owner_selector_retains_match_expressions():
    owner = builders.build_workload("StatefulSet", "web", NAMESPACE)
    owner["spec"]["selector"] = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "old"]}]}
    assert (
        get_constraints(build_replica("StatefulSet"), [*NODES, owner])[0]["labelSelector"] == owner["spec"]["selector"]
    )


@pytest.mark.parametrize("selector", [None, {"matchLabels": {"app": "a-predecessor"}}, {"matchLabels": {}}])
def test_owner_is_requested_and_nothing_is_injected_when_no_owner_selects_pod(selector):
    owner = builders.build_workload("StatefulSet", "web", NAMESPACE)
    owner["spec"]["selector"] = selector
    result = run_admission(build_replica("StatefulSet"), [*NODES, owner] if selector else NODES)
    assert "topologySpreadConstraints" not in result.spec
    assert result.decision.missing_refs == {ObjectRef("StatefulSet", NAMESPACE, "web")}


@pytest.mark.parametrize("entry", ["StatefulSet", "StatefulSet.apps.kruise.io"])
def test_owner_entry_for_other_group_does_not_affect_builtin_kind(entry):
    config = {"spread": {"owners": {entry: ["x"]}}}
    state = [*NODES, builders.build_workload("StatefulSet", "web", NAMESPACE)]
    kruise_pod = build_replica("StatefulSet", labels={"x": "1"})
    kruise_pod["metadata"]["ownerReferences"][0]["apiVersion"] = "apps.kruise.io/v1beta1"
    selectors = [
        get_constraints(pod, state, config)[0]["labelSelector"] for pod in (build_replica("StatefulSet"), kruise_pod)
    ]
    assert selectors == [{"matchLabels": {"app": "web"}}, {"matchLabels": {"x": "1"}}]


def test_other_owner_kinds_opt_in_with_identifying_labels():
    uid = "batch.kubernetes.io/controller-uid"
    assert get_topology_keys(build_replica("Job")) == []
    assert list(get_match_labels(build_replica("Job"), {"spread": {"owners": {"Job": [uid]}}})) == [uid]
    assert get_topology_keys(build_replica("Job"), config={"spread": {"owners": {"Job": ["absent"]}}}) == []


@pytest.mark.parametrize(
    "spec",
    [
        {"nodeName": "n1"},
        {"schedulerName": "volcano"},
        {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [PREFERS_ZONE_A]}}},
        {
            "affinity": {
                "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": ZONE_LABEL}]}
            }
        },
        {"topologySpreadConstraints": [{"topologyKey": HOSTNAME_LABEL}]},
    ],
    ids=str,
)
def test_pod_with_conflicting_scheduling_constraint_is_skipped(spec):
    assert "spread" not in {
        change.reason.rule for change in run_admission(build_replica(**spec), NODES).decision.changes
    }


def test_daemon_set_bare_and_opted_out_pods_are_skipped():
    opted_out_pod = build_replica()
    opted_out_pod["metadata"]["annotations"] = {"podwright.dev/spread": "off"}
    for pod in (
        build_replica("DaemonSet"),
        add_managed_fields(builders.build_pod("bare", NAMESPACE, labels={"app": "web"})),
        opted_out_pod,
    ):
        assert get_topology_keys(pod) == []
    assert get_topology_keys(build_replica(), config={"spread": {"levels": []}}) == []
    assert get_topology_keys(build_replica()) == [ZONE_LABEL, HOSTNAME_LABEL]


def test_topology_key_is_used_only_when_most_feasible_nodes_have_label():
    config = {"spread": {"levels": [{"topologyKey": ZONE_LABEL}, {"topologyKey": RACK_LABEL}]}}
    rackless_node = builders.build_node("n3", {ZONE_LABEL: "a"})
    tainted_nodes = [
        builders.build_node(name, taints=[{"key": "control-plane", "effect": "NoSchedule"}]) for name in "xy"
    ]
    assert get_topology_keys(build_replica(), [*NODES, rackless_node], config) == [ZONE_LABEL, HOSTNAME_LABEL]
    assert get_topology_keys(build_replica(nodeSelector={ZONE_LABEL: "b"}), [*NODES, rackless_node], config) == [
        ZONE_LABEL,
        RACK_LABEL,
        HOSTNAME_LABEL,
    ]
    assert get_topology_keys(build_replica(), [*NODES, *tainted_nodes], config) == [
        ZONE_LABEL,
        RACK_LABEL,
        HOSTNAME_LABEL,
    ]
    assert (
        get_topology_keys(build_replica(tolerations=[{"operator": "Exists"}]), [*NODES, *tainted_nodes], config) == []
    )
    assert get_topology_keys(
        build_replica(nodeSelector={"pool": "scaled-to-zero"}), [*NODES, rackless_node], config
    ) == [
        ZONE_LABEL,
        HOSTNAME_LABEL,
    ]


def test_nodes_excluded_by_dedicated_rule_are_not_counted():
    pool = {"label": "pool", "value": "db", "namespaces": ["elsewhere"]}
    nodes = [
        NODES[0],
        builders.build_node("db", {"pool": "db"}, taints=[{"key": "pool", "value": "db", "effect": "NoSchedule"}]),
    ]
    pod = build_replica(tolerations=[{"operator": "Exists"}])
    assert get_topology_keys(pod, nodes) == []
    assert get_topology_keys(pod, nodes, {"hosts": {"dedicated": [pool]}}) == [ZONE_LABEL, HOSTNAME_LABEL]


def test_karpenter_cluster_requires_explicit_topology_keys():
    nodes = [*NODES, builders.build_node("k", {ZONE_LABEL: "a", RACK_LABEL: "1", "karpenter.sh/nodepool": "default"})]
    assert get_topology_keys(build_replica(), nodes) == []
    assert get_topology_keys(build_replica(), nodes, BY_RACK) == [RACK_LABEL]


@pytest.mark.parametrize(
    ("state", "spec"),
    [
        (build_snapshot(*NODES, serves_karpenter_api=True), {}),
        (NODES, {"nodeSelector": {"karpenter.sh/capacity-type": "spot"}}),
        (NODES, {"affinity": build_node_affinity("karpenter.k8s.aws/instance-family")}),
    ],
    ids=["its-api", "a-selector", "an-affinity"],
)
def test_karpenter_is_detected_without_its_nodes_and_gets_no_implicit_hostname_key(state, spec):
    assert get_topology_keys(build_replica(**spec), state) == []
    assert get_topology_keys(build_replica(**spec), state, BY_RACK) == [RACK_LABEL]
    explicit_hostname_config = {"spread": {"levels": [{"topologyKey": RACK_LABEL}, {"topologyKey": HOSTNAME_LABEL}]}}
    assert get_topology_keys(build_replica(**spec), state, explicit_hostname_config) == [RACK_LABEL, HOSTNAME_LABEL]


def build_zoned_nodes(labelled, unlabelled):
    return [
        builders.build_node(f"n{index}", {ZONE_LABEL: "abc"[index % 3]} if index < labelled else {})
        for index in range(labelled + unlabelled)
    ]


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "config", "expected", "dropped"),
    [
        (29, 1, {}, [ZONE_LABEL, HOSTNAME_LABEL], ()),
        (3, 2, {}, [ZONE_LABEL, HOSTNAME_LABEL], ()),
        (3, 3, {}, [], (ZONE_LABEL,)),
        (2, 4, {}, [], (ZONE_LABEL,)),
        (2, 4, HARD, [ZONE_LABEL, HOSTNAME_LABEL], ()),
        (0, 6, HARD, [], (ZONE_LABEL,)),
        (0, 6, {}, [], ()),
    ],
)
def test_soft_constraint_is_dropped_when_many_nodes_are_unlabelled_and_hard_when_all_are(
    labelled, unlabelled, config, expected, dropped
):
    nodes = build_zoned_nodes(labelled, unlabelled)
    assert get_topology_keys(build_replica(), nodes, config) == expected
    assert run_admission(build_replica(), nodes, config).decision.dropped_topology_keys == dropped


@pytest.mark.parametrize(
    ("zones_with_rack", "zones_without_rack", "has_rack"),
    [
        pytest.param("aabb", "a", True, id="a-fifth"),
        pytest.param("abb", "a", False, id="a-quarter"),
        pytest.param("aabb", "c", False, id="a-whole-zone"),
        pytest.param("abc", "--", True, id="already-excluded-by-zone-constraint"),
    ],
)
def test_soft_rack_constraint_is_dropped_when_it_excludes_many_nodes_or_zone(
    zones_with_rack, zones_without_rack, has_rack
):
    node_labels = [{ZONE_LABEL: zone, RACK_LABEL: zone} for zone in zones_with_rack]
    node_labels += [{ZONE_LABEL: zone} if zone != "-" else {} for zone in zones_without_rack]
    nodes = [builders.build_node(f"n{index}", labels) for index, labels in enumerate(node_labels)]
    config = {"spread": {"levels": [{"topologyKey": RACK_LABEL}, {"topologyKey": ZONE_LABEL}]}}
    assert get_topology_keys(build_replica(), nodes, config) == [RACK_LABEL] * has_rack + [ZONE_LABEL, HOSTNAME_LABEL]


def build_claim(name="data-web-0", annotations=None, **spec):
    manifest = builders.build_manifest("PersistentVolumeClaim", name, NAMESPACE, spec=spec)
    manifest["metadata"]["annotations"] = annotations or {}
    return manifest


def build_claim_volumes(*claims):
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]


def build_allowed_topologies(*zones):
    return {"allowedTopologies": [{"matchLabelExpressions": [{"key": ZONE_LABEL, "values": list(zones)}]}]}


DELAYED_BINDING_CLASS = builders.build_manifest("StorageClass", "disk", volumeBindingMode="WaitForFirstConsumer")
PER_POD_VOLUMES = build_claim_volumes("data-web-0")
DISK_CLAIM = build_claim(storageClassName="disk")


@pytest.mark.parametrize(
    ("kind", "volumes", "state", "is_hard"),
    [
        pytest.param("StatefulSet", [{"name": "tmp", "emptyDir": {}}], [], True, id="no-claim"),
        pytest.param("StatefulSet", PER_POD_VOLUMES, [build_claim()], False, id="classless"),
        pytest.param("StatefulSet", PER_POD_VOLUMES, [DISK_CLAIM], False, id="no-such-class"),
        pytest.param(
            "StatefulSet",
            PER_POD_VOLUMES,
            [DISK_CLAIM, DELAYED_BINDING_CLASS | build_allowed_topologies("a", "b")],
            True,
            id="allowed-in-every-zone",
        ),
        pytest.param(
            "StatefulSet",
            PER_POD_VOLUMES,
            [DISK_CLAIM, DELAYED_BINDING_CLASS | build_allowed_topologies("a")],
            False,
            id="allowed-in-one-zone",
        ),
        pytest.param(
            "StatefulSet", PER_POD_VOLUMES, [DISK_CLAIM, DELAYED_BINDING_CLASS], True, id="wait-for-first-consumer"
        ),
        pytest.param(
            "StatefulSet",
            PER_POD_VOLUMES,
            [build_claim(storageClassName="disk", volumeName="pv"), DELAYED_BINDING_CLASS],
            False,
            id="bound",
        ),
        pytest.param("StatefulSet", PER_POD_VOLUMES, [], False, id="cache-miss"),
        pytest.param(
            "StatefulSet",
            PER_POD_VOLUMES,
            [
                build_claim(storageClassName="disk", annotations={"volume.kubernetes.io/selected-node": "n1"}),
                DELAYED_BINDING_CLASS,
            ],
            False,
            id="provisioning",
        ),
        pytest.param(
            "StatefulSet",
            PER_POD_VOLUMES,
            [DISK_CLAIM, builders.build_manifest("StorageClass", "disk")],
            False,
            id="immediate",
        ),
        pytest.param(
            "StatefulSet",
            build_claim_volumes("data-web-0", "log-web-0"),
            [DISK_CLAIM, build_claim("log-web-0", storageClassName="disk", volumeName="pv"), DELAYED_BINDING_CLASS],
            False,
            id="one-bound",
        ),
        pytest.param(
            "StatefulSet",
            build_claim_volumes("shared"),
            [build_claim("shared", storageClassName="disk"), DELAYED_BINDING_CLASS],
            False,
            id="shared",
        ),
        pytest.param("Deployment", PER_POD_VOLUMES, [DISK_CLAIM, DELAYED_BINDING_CLASS], False, id="deployment"),
        pytest.param("Deployment", [{"name": "scratch", "ephemeral": {}}], [], False, id="ephemeral"),
    ],
)
def test_hard_constraint_becomes_soft_when_volume_restricts_nodes(kind, volumes, state, is_hard):
    state = [*NODES, builders.build_workload(kind, "web", NAMESPACE), *state]
    zone, _ = get_constraints(build_replica(kind, volumes=volumes), state, HARD)
    assert zone["whenUnsatisfiable"] == ("DoNotSchedule" if is_hard else "ScheduleAnyway")


@pytest.mark.parametrize("gang_fields", [{"schedulingGroup": {"podGroupName": "g"}}, {"workloadRef": {"name": "g"}}])
def test_gang_scheduled_pod_gets_neither_spread_nor_default_class(gang_fields):
    state, config = [*NODES, builders.build_priority_class("high", 9)], {"priority": {"default": "high"}}
    assert run_admission(build_replica(), state, config).spec["priority"] == 9
    spec = run_admission(build_replica(**gang_fields), state, config).spec
    assert (spec["priority"], "topologySpreadConstraints" in spec) == (0, False)


@pytest.mark.parametrize(
    ("later_changes", "expected"),
    [
        ({}, ["DoNotSchedule", "ScheduleAnyway"]),
        ({"nodeName": "n1"}, []),
        ({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [PREFERS_ZONE_A]}}}, []),
        ({"nodeSelector": {HOSTNAME_LABEL: "bare"}}, []),
        ({"volumes": PER_POD_VOLUMES}, ["ScheduleAnyway"] * 2),
        ({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}, ["ScheduleAnyway"] * 2),
    ],
    ids=str,
)
def test_reinvocation_updates_constraints_after_later_webhook(later_changes, expected):
    nodes = [*build_zoned_nodes(9, 0), builders.build_node("bare")]
    first = run_admission(build_replica(), nodes, HARD).pod
    second = run_admission(first | {"spec": first["spec"] | later_changes}, nodes, HARD)
    assert [constraint["whenUnsatisfiable"] for constraint in second.spec["topologySpreadConstraints"]] == expected
    assert ("spread" in second.pod["metadata"]["annotations"]["podwright.dev/applied"]) == bool(expected)
