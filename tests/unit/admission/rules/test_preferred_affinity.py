import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.admission import NAMESPACE, add_managed_fields, build_snapshot, run_admission
from tests.support.placement import build_workload_on_nodes
from webhook.api.annotations import MOVE_TO_ANNOTATION, MOVING_LABEL, SPREAD_ANNOTATION, TEMPLATE_HASH_LABEL
from webhook.api.meta import ObjectRef
from webhook.api.pod_templates import build_pod_from_manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.api.store import Store
from webhook.placement.feasibility import Feasibility, UpkeepSettings
from webhook.placement.movability import MoveCause
from webhook.placement.moves import MoveSkippedError, plan_move
from webhook.placement.pod_index import PodIndex
from webhook.reports.live.pod_diff import extract_scheduling_fields
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL

NODES = [builders.build_node(zone, {ZONE_LABEL: zone}) for zone in "abc"]
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
ORDER = {"upkeep": {"action": "order"}}
EVICT_FIRST = {"upkeep": {"action": "move", "evictFirst": True}}
EVACUATION_TAINT = {"key": "podwright.dev/evacuate", "effect": "PreferNoSchedule"}
PREFERS_SPOT = {
    "nodeAffinity": {
        PREFERRED: [{"weight": 50, "preference": {"matchExpressions": [{"key": "spot", "operator": "Exists"}]}}]
    }
}


def get_preferences(result):
    terms = result.spec.get("affinity", {}).get("nodeAffinity", {}).get(PREFERRED, [])
    return [(term["weight"], term["preference"]["matchExpressions"][0].get("values")) for term in terms]


def build_members(node_names, first_ordinal=0):
    """Build the pods of the StatefulSet `web`, one for each node name. `-` means no pod."""
    pods = build_workload_on_nodes(*node_names, kind="StatefulSet").pods
    return [replace(pod, name=f"web-{index}") for index, pod in enumerate(pods, first_ordinal) if pod.node != "-"]


def admit_stateful_set_pod(*state, config=ORDER, **spec):
    stateful_set = builders.build_workload("StatefulSet", "web", NAMESPACE, replicas=3, **spec)
    snapshot = build_snapshot(*NODES, stateful_set, *state)
    snapshot.objects[ObjectRef("Pod", NAMESPACE, "app=web")] = build_members("-a")
    return run_admission(add_managed_fields(build_pod_from_manifest(stateful_set, NAMESPACE)), snapshot, config)


def test_stateful_set_pod_prefers_least_populated_zones_only_when_action_is_order():
    assert get_preferences(admit_stateful_set_pod()) == [(100, ["b", "c"])]
    assert (
        get_preferences(admit_stateful_set_pod(config={}))
        == get_preferences(admit_stateful_set_pod(config=ORDER | {"mode": "observe"}))
        == []
    )


@pytest.mark.parametrize(("volume", "expected"), [("", [(100, ["b", "c"])]), ("pv", [])])
def test_stateful_set_pod_gets_no_affinity_when_volume_is_bound(volume, expected):
    storage_class = builders.build_manifest("StorageClass", "disk", volumeBindingMode="WaitForFirstConsumer")
    spec = {"storageClassName": "disk", "volumeName": volume}
    claim = builders.build_manifest("PersistentVolumeClaim", "data-web-0", NAMESPACE, spec=spec)
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data-web-0"}}]
    assert get_preferences(admit_stateful_set_pod(storage_class, claim, volumes=volumes)) == expected


def test_standby_gets_affinity_from_annotation_and_retains_spread_on_reinvocation():
    pod = build_pod_from_manifest(builders.build_workload("Deployment", "web", NAMESPACE), NAMESPACE)
    metadata = pod["metadata"]
    metadata["labels"][MOVING_LABEL] = metadata["labels"][TEMPLATE_HASH_LABEL]
    metadata["annotations"] = {MOVE_TO_ANNOTATION: f'{{"{ZONE_LABEL}": ["c"]}}'}
    [replica_set] = metadata["ownerReferences"]
    metadata["ownerReferences"] = [
        replica_set | {"kind": "Deployment", "name": "web"},
        replica_set | {"controller": False},
    ]
    config = {"upkeep": {"action": "move"}}
    result = run_admission(add_managed_fields(pod), NODES, config)
    assert (get_preferences(result), len(result.spec["topologySpreadConstraints"])) == ([(100, ["c"])], 2)
    assert run_admission(result.pod, NODES, config).decision.patch == []


def build_successor(node_names, replicas, nodes=NODES, strategy="Recreate", pod_changes=None, **spec):
    """Return a new pod of a Deployment, and a snapshot that lists one sibling for each of `node_names`."""
    deployment = builders.build_workload("Deployment", "web", NAMESPACE, replicas=replicas, **spec)
    deployment["spec"]["strategy"] = {"type": strategy}
    pod, snapshot = build_pod_from_manifest(deployment, NAMESPACE), build_snapshot(*nodes, deployment)
    siblings = build_workload_on_nodes(*node_names, **spec).pods
    siblings[0] = replace(siblings[0], **pod_changes or {})
    selector = f"{TEMPLATE_HASH_LABEL}={pod['metadata']['labels'][TEMPLATE_HASH_LABEL]}"
    snapshot.objects[ObjectRef("Pod", NAMESPACE, selector)] = siblings
    return add_managed_fields(pod), snapshot


@pytest.mark.parametrize(
    ("node_names", "replicas", "pod_changes", "expected"),
    [
        pytest.param("ab", 3, {}, [(100, ["c"])], id="evicted-pod-is-gone"),
        pytest.param("aaa", 3, {"deleting": True}, [(100, ["b", "c"])], id="evicted-pod-is-terminating"),
        pytest.param("aab", 3, {}, [(100, ["c"])], id="stale-list"),
        pytest.param("aabc", 4, {}, [], id="stale-list-of-even-workload"),
        pytest.param("ab", 9, {}, [], id="scale-up"),
        pytest.param("aab", 4, {"node": "", "ready": False}, [], id="pending-sibling"),
        pytest.param("aaab", 3, {}, [], id="stale-replica-count"),
    ],
)
def test_successor_prefers_least_populated_zones_only_when_one_replica_is_missing(
    node_names, replicas, pod_changes, expected
):
    pod, snapshot = build_successor(node_names, replicas, pod_changes=pod_changes)
    result = run_admission(pod, snapshot, EVICT_FIRST)
    assert (get_preferences(result), result.decision.missing_refs) == (expected, set())
    assert run_admission(result.pod, snapshot, EVICT_FIRST).decision.patch == []


@pytest.mark.parametrize("upkeep", [{"action": "move"}, {"action": "order", "evictFirst": True}])
def test_successor_causes_no_read_when_evict_first_is_inactive(upkeep):
    result = run_admission(build_successor("ab", 3)[0], NODES, {"upkeep": upkeep})
    assert (get_preferences(result), result.decision.missing_refs) == ([], set())


def test_successor_gets_no_affinity_when_deployment_can_surge_or_opts_out():
    assert get_preferences(run_admission(*build_successor("ab", 3, strategy="RollingUpdate"), EVICT_FIRST)) == []
    pod, snapshot = build_successor("ab", 3)
    pod["metadata"]["annotations"] = {SPREAD_ANNOTATION: "off"}
    assert get_preferences(run_admission(pod, snapshot, EVICT_FIRST)) == []


@pytest.mark.parametrize("node_names", [["b", "c"], ["drained", "b", "c"]], ids=["fresh-list", "stale-list"])
def test_successor_stays_in_zone_of_evacuating_node(node_names):
    nodes = [
        *NODES,
        builders.build_node("drained", {ZONE_LABEL: "a"}, taints=[EVACUATION_TAINT]),
        builders.build_node("d", {ZONE_LABEL: "d"}, taints=[EVACUATION_TAINT]),
    ]
    assert get_preferences(run_admission(*build_successor(node_names, 3, nodes), EVICT_FIRST)) == [(100, ["a"])]


@pytest.mark.parametrize(("spot_zones", "expected"), [("abc", [(50, None), (100, ["c"])]), ("ab", [(50, None)])])
def test_successor_with_preference_gets_affinity_when_every_zone_satisfies_it(spot_zones, expected):
    nodes = [*NODES, *(builders.build_node(f"spot-{zone}", {ZONE_LABEL: zone, "spot": ""}) for zone in spot_zones)]
    pod, snapshot = build_successor("ab", 3, nodes, affinity=PREFERS_SPOT)
    result = run_admission(pod, snapshot, EVICT_FIRST)
    assert get_preferences(result) == expected
    assert run_admission(result.pod, snapshot, EVICT_FIRST).decision.patch == []


def test_successor_prefers_only_zones_that_satisfy_required_pod_affinity():
    term = {"topologyKey": ZONE_LABEL, "labelSelector": {"matchLabels": {"app": "db"}}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    pod, snapshot = build_successor("aa", 3, affinity=affinity)
    snapshot.objects[ObjectRef("Pod", NAMESPACE, "app=db")] = build_members("ab")
    assert get_preferences(run_admission(pod, snapshot, EVICT_FIRST)) == [(100, ["b"])]


def test_successor_lists_pods_of_bounded_number_of_affinity_terms():
    terms = [{"topologyKey": ZONE_LABEL, "labelSelector": {"matchLabels": {"app": f"db{n}"}}} for n in range(50)]
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    result = run_admission(*build_successor("aa", 3, affinity=affinity), EVICT_FIRST)
    assert {ref.name for ref in result.decision.missing_refs} == {"app=db0", "app=db1", "app=db2"}


@pytest.mark.parametrize(("replicas", "lists_pods"), [(100, True), (101, False)])
@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_evict_first_lists_siblings_only_up_to_max_replicas(kind, replicas, lists_pods):
    workload = builders.build_workload(kind, "web", NAMESPACE, replicas=replicas)
    workload["spec"]["strategy"] = {"type": "Recreate"}
    pod = add_managed_fields(build_pod_from_manifest(workload, NAMESPACE))
    missing_refs = run_admission(pod, [*NODES, workload], EVICT_FIRST).decision.missing_refs
    assert [ref.kind for ref in missing_refs] == ["Pod"] * lists_pods


def test_successor_causes_no_read_when_deployment_name_is_empty():
    """A read without a name would list all Deployments of the namespace."""
    pod, _ = build_successor("ab", 3)
    pod["metadata"]["ownerReferences"][0]["name"] = f"-{pod['metadata']['labels'][TEMPLATE_HASH_LABEL]}"
    assert run_admission(pod, NODES, EVICT_FIRST).decision.missing_refs == set()


def test_successor_targets_equal_those_of_planner():
    rng, move_count = random.Random(1), 0
    config = EVICT_FIRST | {"spread": {"levels": [{"topologyKey": ZONE_LABEL}, {"topologyKey": RACK_LABEL}]}}
    names = [zone + rack for zone in "abc" for rack in "12"]
    for _ in range(40):
        cordoned = rng.choice(names)
        nodes = [builders.build_node(n, {ZONE_LABEL: n[0], RACK_LABEL: n}, unschedulable=n == cordoned) for n in names]
        workload = build_workload_on_nodes(*rng.choices(names, [5, 2, 2, 1, 1, 1], k=rng.randint(2, 9)))
        workload.record = replace(workload.record, can_surge=False)
        settings = UpkeepSettings({ZONE_LABEL: 1, RACK_LABEL: 1}, evict_first=True)
        feasibility = Feasibility(workload, settings, build_snapshot(*nodes).nodes, PodIndex(Store(), {}))
        try:
            move = plan_move(feasibility, MoveCause.SKEW, None)
        except MoveSkippedError:
            continue
        move_count += 1
        remaining = [pod.node for pod in workload.pods if pod is not move.pod]
        spec = run_admission(*build_successor(remaining, len(workload.pods), nodes), config).spec
        [term] = spec["affinity"]["nodeAffinity"][PREFERRED]
        assert {item["key"]: item["values"] for item in term["preference"]["matchExpressions"]} == move.targets
    assert move_count > 20


def build_volume_objects(ordinal, zones):
    """Build the claim of member `ordinal`, and a volume that `zones` can attach. Without `zones` it is unbound."""
    spec = {"storageClassName": "disk", "volumeName": f"pv-{ordinal}" if zones else ""}
    claim = builders.build_manifest("PersistentVolumeClaim", f"data-web-{ordinal}", NAMESPACE, spec=spec)
    return claim, builders.build_manifest("PersistentVolume", f"pv-{ordinal}", labels={ZONE_LABEL: "__".join(zones)})


def admit_member(ordinal, members, replicas, volume_zones=(), config=ORDER, first_ordinal=0, **spec):
    """Admit one member of a Parallel set. `volume_zones` has the zones of each bound volume, from the first ordinal."""
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": f"data-web-{ordinal}"}}]
    stateful_set = builders.build_workload("StatefulSet", "web", NAMESPACE, replicas=replicas, volumes=volumes, **spec)
    stateful_set["spec"] |= {"podManagementPolicy": "Parallel", "ordinals": {"start": first_ordinal}}
    pod = build_pod_from_manifest(stateful_set, NAMESPACE)
    pod["metadata"]["name"] = pod["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"] = f"web-{ordinal}"
    zones_by_ordinal = {ordinal: ""} | dict(enumerate(volume_zones, first_ordinal))
    snapshot = build_snapshot(
        *NODES,
        stateful_set,
        builders.build_manifest("StorageClass", "disk", volumeBindingMode="WaitForFirstConsumer"),
        *(manifest for item in zones_by_ordinal.items() for manifest in build_volume_objects(*item)),
    )
    snapshot.objects[ObjectRef("Pod", NAMESPACE, "app=web")] = build_members(members, first_ordinal)
    return run_admission(add_managed_fields(pod), snapshot, config)


@pytest.mark.parametrize(
    ("members", "volume_zones", "config", "expected"),
    [
        pytest.param("-ab", ["abc"], EVICT_FIRST, [(100, ["c"])], id="any-zone"),
        pytest.param("cab", ["abc"], EVICT_FIRST, [(100, ["c"])], id="stale-list"),
        pytest.param("-aa", ["ab"], EVICT_FIRST, [(100, ["b"])], id="regional-volume"),
        pytest.param("-aa", ["a"], EVICT_FIRST, [], id="zonal-volume"),
        pytest.param("--a", ["abc"], EVICT_FIRST, [], id="several-members-missing"),
        pytest.param("-ab", ["abc"], {"upkeep": {"action": "move"}}, [], id="no-evict-first"),
    ],
)
def test_member_with_bound_volume_prefers_least_populated_zone_that_it_allows(members, volume_zones, config, expected):
    assert get_preferences(admit_member(0, members, 3, volume_zones, config)) == expected


def get_target_zone(result):
    [(_, [zone])] = get_preferences(result)
    return zone


@pytest.mark.parametrize("replicas", range(3, 10))
@pytest.mark.parametrize("first_ordinal", [0, 5])
def test_parallel_members_are_even_when_admitted_at_once(replicas, first_ordinal):
    counts = Counter(
        get_target_zone(admit_member(first_ordinal + index, "-", replicas, first_ordinal=first_ordinal))
        for index in range(replicas)
    )
    assert sorted(counts.values()) == [(replicas + index) // 3 for index in range(3)]


@pytest.mark.parametrize("zones", ["aab", "bbc", "cca", "aac"])
@pytest.mark.parametrize("has_pods", [True, False], ids=["nodes", "retained-volumes"])
def test_parallel_members_complete_uneven_set(zones, has_pods):
    new_zones = [get_target_zone(admit_member(ordinal, zones if has_pods else "-", 6, zones)) for ordinal in (3, 4, 5)]
    assert sorted([*zones, *new_zones]) == list("aabbcc")


def test_member_gets_no_affinity_when_even_zones_would_defeat_its_soft_hostname_constraint():
    constraints = [{"maxSkew": 1, "topologyKey": HOSTNAME_LABEL, "whenUnsatisfiable": "ScheduleAnyway"}]
    results = (admit_member(0, "-", replicas, topologySpreadConstraints=constraints) for replicas in (3, 4))
    assert [len(get_preferences(result)) for result in results] == [1, 0]


def test_parallel_member_rereads_set_when_its_ordinal_exceeds_cached_replicas():
    result = admit_member(4, "aab", 3)
    assert (get_preferences(result), result.decision.missing_refs) == ([], {ObjectRef("StatefulSet", NAMESPACE, "web")})


def test_parallel_member_reads_one_other_claim_when_set_is_new():
    assert admit_member(5, "-", 50).decision.missing_refs == {
        ObjectRef("PersistentVolumeClaim", NAMESPACE, "data-web-0")
    }


def test_reported_fields_have_declared_preference_and_omit_injected_one():
    pod = run_admission(*build_successor("ab", 3, affinity=PREFERS_SPOT), EVICT_FIRST).pod
    assert "steer" in pod["metadata"]["annotations"]["podwright.dev/applied"]
    preferences = [field.name for field in extract_scheduling_fields(pod) if field.name.startswith("preference")]
    assert preferences == ["preference for (spot Exists)"]
