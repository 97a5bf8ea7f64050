import json

import pytest

from tests.support.admission import (
    NAMESPACE,
    add_managed_fields,
    build_resolver,
    build_review,
    build_snapshot,
    run_admission,
)
from tests.support.reports import get_finding_ids, run_json_report
from webhook.admission.objects import validate_workload
from webhook.api.annotations import SPREAD_ANNOTATION
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL, build_container
from webhook.server.decoding import decode_request

GPU = "nvidia.com/gpu"
GPU_TAINT = {"key": GPU, "value": "present", "effect": "NoSchedule"}
UNREACHABLE_TAINTS = [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]
NO_NODE, ONE_DOMAIN, MISMATCH = "placement/no-node", "spread/one-domain", "spread/selector-mismatch"


def build_gpu_node(zone, **spec):
    node = builders.build_node(f"gpu-{zone}", {ZONE_LABEL: zone, "pool": "gpu"}, **{"taints": [GPU_TAINT]} | spec)
    node["status"]["allocatable"][GPU] = "1"
    return node


NODES = [
    *(builders.build_node(zone, {ZONE_LABEL: zone, "pool": "web"}) for zone in "abc"),
    build_gpu_node("a"),
    build_gpu_node("b"),
]


def build_workload(*containers, kind="Deployment", replicas=3, **fields):
    return builders.build_workload(kind, "web", NAMESPACE, *containers, replicas=replicas, **fields)


def build_node_affinity(key, *values):
    terms = [{"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def build_zone_constraints(**fields):
    return [{"topologyKey": ZONE_LABEL, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **fields}]


def build_min_domains_workload(min_domains, replicas=5, **fields):
    constraints = build_zone_constraints(
        labelSelector={"matchLabels": {"app": "web"}}, minDomains=min_domains, **fields
    )
    return build_workload(replicas=replicas, topologySpreadConstraints=constraints)


def collect_warnings(workload, nodes=NODES, **config):
    request = decode_request(json.dumps(build_review(workload)).encode())
    decision = validate_workload(request, build_snapshot(*nodes), build_resolver(**config))
    assert decision.allowed
    return {finding.id: finding.message for finding in decision.findings}


@pytest.mark.parametrize(
    ("workload", "finding_id", "expected_text"),
    [
        (
            build_workload(nodeSelector={"pool": "wbe", ZONE_LABEL: "a"}),
            NO_NODE,
            "pool=wbe now, so it stays Pending unless",
        ),
        (build_workload(nodeSelector={"pool": "gpu", ZONE_LABEL: "c"}), NO_NODE, f"pool=gpu, {ZONE_LABEL}=c"),
        (build_workload(affinity=build_node_affinity(ZONE_LABEL, "d")), NO_NODE, "required node affinity"),
        (
            build_workload(nodeSelector={ZONE_LABEL: "a"}, affinity=build_node_affinity(ZONE_LABEL, "b")),
            NO_NODE,
            "nodeSelector together with its",
        ),
        (build_workload(nodeName="gone"), NO_NODE, 'no node "gone"'),
        (build_workload(nodeSelector={"pool": "gpu"}), NO_NODE, f"({GPU}=present:NoSchedule)"),
        (
            build_workload(build_container(limits={GPU: "1"})),
            "resources/fits-no-node",
            f"({GPU}=present:NoSchedule); add a toleration",
        ),
        (build_workload(build_container(limits={GPU: "2"})), "resources/fits-no-node", "add a larger node"),
        (
            build_workload(nodeSelector={ZONE_LABEL: "b"}),
            ONE_DOMAIN,
            f"its 3 replicas can only run in {ZONE_LABEL}=b, one of 3",
        ),
        (
            build_workload(kind="StatefulSet", affinity=build_node_affinity(ZONE_LABEL, "c", "d")),
            ONE_DOMAIN,
            f"{ZONE_LABEL}=c",
        ),
        (build_workload(topologySpreadConstraints=build_zone_constraints()), MISMATCH, "has no labelSelector"),
        *(
            (
                build_workload(topologySpreadConstraints=build_zone_constraints(**fields)),
                MISMATCH,
                "empty labelSelector",
            )
            for fields in (
                {"labelSelector": {}},
                {"labelSelector": {"matchLabels": {}, "matchExpressions": []}},
                {"labelSelector": {}, "matchLabelKeys": ["absent"]},
            )
        ),
        (build_min_domains_workload(4), "spread/too-few-domains", "so 2 of 5 replicas stay Pending"),
        (build_min_domains_workload(4, replicas=7, maxSkew=2), "spread/too-few-domains", "so 1 of 7 replicas"),
        (
            build_workload(
                topologySpreadConstraints=build_zone_constraints(labelSelector={"matchLabels": {"app": "api"}})
            ),
            MISMATCH,
            "own",
        ),
    ],
)
def test_validate_workload_and_check_both_warn(workload, finding_id, expected_text, tmp_path):
    warnings = collect_warnings(workload)
    assert list(warnings) == [finding_id]
    assert expected_text in warnings[finding_id]
    assert len(f"{finding_id}: {warnings[finding_id]}") <= 256, "the API server would truncate the remediation"
    (tmp_path / "nodes.yaml").write_text(dump_yaml(NODES))
    assert finding_id in get_finding_ids(
        run_json_report("check", "-", "--state", tmp_path, stdin=[workload])["results"][0]
    )


@pytest.mark.parametrize(
    ("workload", "nodes"),
    [
        (build_workload(), NODES),
        (build_workload(nodeSelector={"pool": "web"}), NODES),
        (
            build_workload(build_container(limits={GPU: "1"}), nodeSelector={"pool": "gpu"}, tolerations=[GPU_TAINT]),
            NODES,
        ),
        (build_workload(nodeSelector={"pool": "gpu"}, runtimeClassName="nvidia"), NODES),
        (build_workload(build_container(limits={GPU: "1"}), runtimeClassName="nvidia"), NODES),
        (build_workload(replicas=1, nodeSelector={ZONE_LABEL: "a"}), NODES),
        (build_workload(replicas=1, nodeName="gpu-a"), NODES),
        (build_workload(kind="DaemonSet", nodeSelector={"kubernetes.io/os": "windows"}), NODES),
        (build_workload(schedulerName="serverless", nodeSelector={"pool": "none"}), NODES),
        (
            build_workload(
                topologySpreadConstraints=build_zone_constraints(labelSelector={"matchLabels": {"app": "web"}})
            ),
            NODES,
        ),
        (build_workload(nodeSelector={"pool": "any"}), []),
        (
            build_workload(topologySpreadConstraints=build_zone_constraints(labelSelector={}, matchLabelKeys=["app"])),
            NODES,
        ),
        (build_min_domains_workload(3), NODES),
        (build_min_domains_workload(4, replicas=3), NODES),
        (build_min_domains_workload(4), []),
        (build_workload(build_container(requests={"cpu": "100m"})), [NODES[0] | {"status": {}}]),
        (
            build_workload(),
            [
                *(builders.build_node(f"n{index}", {ZONE_LABEL: "ab"[index % 2]}) for index in range(9)),
                builders.build_node("unlabelled"),
            ],
        ),
        (build_workload(nodeSelector={ZONE_LABEL: "a"}), NODES[:1]),
        (build_workload(nodeSelector={"pool": "web"}), [NODES[0], build_gpu_node("b")]),
        (build_workload(nodeSelector={"pool": "web"}, runtimeClassName="crun"), [NODES[0], build_gpu_node("b")]),
        (build_workload(nodeSelector={"pool": "web"}), [builders.build_node("a", {"pool": "web"}, unschedulable=True)]),
        (
            build_workload(nodeSelector={"pool": "web"}),
            [NODES[0], builders.build_node("b", {ZONE_LABEL: "b", "pool": "web"}, taints=UNREACHABLE_TAINTS)],
        ),
        (
            build_workload(build_container(limits={GPU: "1"})),
            [NODES[0], build_gpu_node("a", taints=UNREACHABLE_TAINTS)],
        ),
    ],
)
def test_valid_workload_has_no_warnings(workload, nodes):
    assert collect_warnings(workload, nodes) == {}


def test_single_domain_warning_is_suppressed_by_opt_out():
    workload = build_workload(nodeSelector={ZONE_LABEL: "a"})
    workload["spec"]["template"]["metadata"]["annotations"] = {SPREAD_ANNOTATION: "off"}
    assert collect_warnings(workload) == {}


def test_single_domain_warning_covers_configured_topology_keys():
    nodes = [builders.build_node(rack, {RACK_LABEL: rack}) for rack in "12"]
    warnings = collect_warnings(
        build_workload(nodeSelector={RACK_LABEL: "1"}), nodes, spread={"levels": [{"topologyKey": RACK_LABEL}]}
    )
    assert f"{RACK_LABEL}=1, one of 2" in warnings[ONE_DOMAIN]


def test_checks_use_pod_after_dedicated_rule():
    taints = [{"key": "team", "value": "shop", "effect": "NoSchedule"}]
    nodes = [*NODES, builders.build_node("dedicated", {ZONE_LABEL: "a", "team": "shop"}, taints=taints)]
    pool, node_selector = {"label": "team", "value": "shop", "namespaces": [NAMESPACE]}, {"team": "shop"}
    assert (
        collect_warnings(build_workload(replicas=1, nodeSelector=node_selector), nodes, hosts={"dedicated": [pool]})
        == {}
    )
    assert list(collect_warnings(build_workload(), nodes, hosts={"dedicated": [pool | {"confine": True}]})) == [
        ONE_DOMAIN
    ]
    other_hosts_config = {"dedicated": [pool | {"namespaces": ["bank"]}]}
    assert list(collect_warnings(build_workload(nodeSelector=node_selector), nodes, hosts=other_hosts_config)) == [
        "dedicated/stays-pending"
    ]


def test_bare_pod_gets_warning_at_admission():
    pod = add_managed_fields(builders.build_pod("a", NAMESPACE, nodeSelector={"pool": "x"}))
    assert run_admission(pod, NODES).ids == [NO_NODE]
