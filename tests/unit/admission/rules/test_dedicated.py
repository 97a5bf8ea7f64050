"""The dedicated rule: which pods get a pool's toleration, and which are confined, excluded or denied."""

import pytest

from tests.support.admission import NAMESPACE, add_managed_fields, build_snapshot, run_admission
from webhook.api.pod import Toleration
from webhook.sandbox import builders

VALIDATE = "validate"

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
DB = {"label": "pool", "value": "db", "requirePodLabels": {"tier": "db"}}
GPU = {"label": "pool", "value": "gpu", "namespaces": [NAMESPACE]}
CONFINE = {"confine": True}
AUTHORIZED = {"labels": {"tier": "db"}}
TOLERATE_ALL = {"tolerations": [{"operator": "Exists"}]}
CONTROLLER_USER = "system:serviceaccount:kube-system:daemon-set-controller"


def build_pod(**spec):
    return add_managed_fields(builders.build_pod("pod", NAMESPACE, **spec))


def build_config(*pools, **settings):
    return {"hosts": {"dedicated": list(pools)}, **settings}


def build_toleration_spec(**toleration):
    return {"tolerations": [toleration]}


def build_affinity_spec(*terms):
    """Each of `terms` is a tuple of an operator and its values, for one requirement on the pool's label."""
    selector_terms = [
        {"matchExpressions": [{"key": "pool", "operator": op, "values": values}]} for op, *values in terms
    ]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": selector_terms}}}}


def get_pool_constraints(result):
    """Return the values of the pod's tolerations, and its node requirements."""
    terms = result.spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {}).get("nodeSelectorTerms", [])
    return (
        [toleration["value"] for toleration in result.spec.get("tolerations", []) if "value" in toleration],
        [
            " ".join([expression["operator"], *expression["values"]])
            for term in terms
            for expression in term["matchExpressions"]
        ],
    )


@pytest.mark.parametrize(
    ("spec", "settings", "tolerated", "required"),
    [
        pytest.param({}, build_config(DB), [], [], id="no toleration"),
        pytest.param(AUTHORIZED, build_config(DB), ["db"], [], id="authorized by label"),
        pytest.param({"labels": {"tier": "web"}}, build_config(DB), [], [], id="another value of the label"),
        pytest.param({}, build_config(GPU), ["gpu"], [], id="authorized by namespace"),
        pytest.param(
            AUTHORIZED, build_config(DB | {"namespaces": ["bank"]}), [], [], id="the label in another namespace"
        ),
        pytest.param(AUTHORIZED | TOLERATE_ALL, build_config(DB), [], [], id="no second toleration"),
        pytest.param(AUTHORIZED, build_config(DB | CONFINE), ["db"], ["In db"], id="confined"),
        pytest.param({}, build_config(DB | CONFINE), [], [], id="only authorized pods are confined"),
        pytest.param(
            AUTHORIZED, build_config(DB | CONFINE, GPU | CONFINE), ["db", "gpu"], ["In db"], id="confined to first pool"
        ),
        pytest.param(
            AUTHORIZED,
            build_config(DB, GPU | CONFINE),
            ["db", "gpu"],
            ["In gpu"],
            id="confined to first confining pool",
        ),
        pytest.param(
            AUTHORIZED | {"nodeName": "n1"}, build_config(DB | CONFINE), ["db"], [], id="not confined with nodeName"
        ),
        pytest.param(
            {}, build_config(DB | CONFINE, infrastructureNamespaces=[NAMESPACE]), ["db"], [], id="infrastructure"
        ),
        pytest.param(TOLERATE_ALL, build_config(DB), [], ["NotIn db"], id="wildcard toleration is excluded"),
        pytest.param({"nodeName": "n1"}, build_config(DB), [], ["NotIn db"], id="unknown nodeName is excluded"),
        pytest.param(
            TOLERATE_ALL | {"nodeSelector": {"pool": "web"}},
            build_config(DB),
            [],
            [],
            id="nodeSelector already excludes pool",
        ),
    ],
)
def test_mutate_sets_tolerations_and_node_affinity(spec, settings, tolerated, required):
    result = run_admission(build_pod(**spec), [], settings)
    assert get_pool_constraints(result) == (tolerated, required)
    assert run_admission(result.pod, [], settings).decision.patch == []
    assert run_admission(result.pod, [], settings, VALIDATE).decision.allowed


@pytest.mark.parametrize(
    ("spec", "admitted"),
    [
        (TOLERATE_ALL, False),
        (TOLERATE_ALL | AUTHORIZED, True),
        ({"nodeName": "n1"}, False),
        (build_toleration_spec(key="pool", value="db"), False),
        (build_toleration_spec(key="pool", value="web"), True),
        (build_toleration_spec(key="pool", operator="Exists"), False),
        (build_toleration_spec(key="other", operator="Exists"), True),
        (build_toleration_spec(operator="Exists", effect="NoExecute"), True),
        (TOLERATE_ALL | {"nodeSelector": {"pool": "db"}}, False),
        (TOLERATE_ALL | {"nodeSelector": {"other": "web"}}, False),
        (TOLERATE_ALL | build_affinity_spec(("NotIn", "db")), True),
        (TOLERATE_ALL | build_affinity_spec(("NotIn", "web")), False),
        (TOLERATE_ALL | build_affinity_spec(("In", "web")), True),
        (TOLERATE_ALL | build_affinity_spec(("In", "web", "db")), False),
        (TOLERATE_ALL | build_affinity_spec(("DoesNotExist",)), True),
        (TOLERATE_ALL | build_affinity_spec(("NotIn", "db"), ("Exists",)), False),
    ],
    ids=str,
)
def test_validate_denies_unauthorized_pod_that_can_run_on_pool(spec, admitted):
    result = run_admission(build_pod(**spec), [], build_config(DB), VALIDATE)
    assert (result.decision.allowed, result.ids) == (admitted, [] if admitted else ["dedicated/not-entitled"])


@pytest.mark.parametrize(
    ("owner", "user", "is_exempt"),
    [("DaemonSet", CONTROLLER_USER, True), ("DaemonSet", "alice", False), ("ReplicaSet", CONTROLLER_USER, False)],
)
def test_daemon_set_pod_is_exempt_only_when_its_controller_sends_it(owner, user, is_exempt):
    pod = build_pod(**TOLERATE_ALL)
    pod["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": owner, "name": "x", "controller": True}]
    assert get_pool_constraints(run_admission(pod, [], build_config(DB), user=user)) == (
        [],
        [] if is_exempt else ["NotIn db"],
    )
    assert run_admission(pod, [], build_config(DB), VALIDATE, user=user).decision.allowed == is_exempt


@pytest.mark.parametrize(
    ("operator", "toleration_value", "taint_value", "tolerated"),
    [
        ("Gt", "900", "950", True),
        ("Gt", "950", "950", False),
        ("Gt", "-1", "0", True),
        ("Lt", "1000", "950", True),
        ("Lt", "950", "950", False),
        ("Lt", "900", "950", False),
        ("Gt", "1", "db", False),
        ("Gt", "1", "0950", False),
        ("Gt", "1", str(2**63), False),
        ("Gt", "db", "db", False),
    ],
)
def test_numeric_toleration_is_compared_with_taint_value(operator, toleration_value, taint_value, tolerated):
    pod, settings = (
        build_pod(**build_toleration_spec(key="pool", operator=operator, value=toleration_value)),
        build_config(DB | {"value": taint_value}),
    )
    assert run_admission(pod, [], settings, VALIDATE).decision.allowed != tolerated
    assert get_pool_constraints(run_admission(pod, [], settings))[1] == ([f"NotIn {taint_value}"] if tolerated else [])
    nodes = build_snapshot(
        builders.build_node("n1", taints=[{"key": "pool", "value": taint_value, "effect": "NoSchedule"}])
    ).nodes
    assert bool(nodes.get_untolerated_nodes((Toleration("pool", operator, toleration_value),))) != tolerated
