"""Tests of the sections that `init` renders, for clusters that would each need their own control plane."""

import pytest

from tests.support.admission import build_snapshot
from webhook.api.meta import ObjectMeta
from webhook.api.priority import PriorityClass, PriorityClasses
from webhook.api.selectors import ZONE_LABEL
from webhook.documents.config import parse_config
from webhook.policy.resolver import PolicyResolver
from webhook.reports.init.priority import MAX_OVERRIDDEN_NAMESPACES, render_priority_section
from webhook.reports.init.spread import render_spread_section
from webhook.reports.live.workloads import LiveWorkload, PodSummary, WorkloadSource, assign_identifying_keys
from webhook.sandbox import builders
from webhook.sandbox.builders import RACK_LABEL

REGION = "topology.kubernetes.io/region"
KARPENTER = {"karpenter.sh/nodepool": "default"}
BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"


def parse_config_lines(lines):
    return parse_config("\n".join(["kind: Config", *lines]))


@pytest.mark.parametrize(
    ("labels", "expected_keys", "expected_text"),
    [
        ([], None, "No node label divides"),
        ([{"pool": "a", "track": "1"}, {"pool": "b", "track": "2"}], None, "No node label divides"),
        ([{ZONE_LABEL: "a"}, {ZONE_LABEL: "a"}], None, "nothing to spread over"),
        (
            [{ZONE_LABEL: zone, BETA_ZONE: zone, REGION: "eu", "cloud/zone-id": f"z{zone}"} for zone in "ab"],
            [ZONE_LABEL],
            "2 of 2",
        ),
        ([{BETA_ZONE: "a"}, {BETA_ZONE: "b"}], [BETA_ZONE], ""),
        ([{ZONE_LABEL: "a", RACK_LABEL: "1"}, {ZONE_LABEL: "a", RACK_LABEL: "2"}], [RACK_LABEL], ""),
        ([{REGION: region, ZONE_LABEL: region + zone} for region in "xy" for zone in "ab"], [REGION, ZONE_LABEL], ""),
        (
            [{ZONE_LABEL: zone, RACK_LABEL: rack} for zone in "ab" for rack in "12"],
            [ZONE_LABEL],
            "make the values unique",
        ),
        (
            [{ZONE_LABEL: "a", RACK_LABEL: "1"}, {ZONE_LABEL: "a", RACK_LABEL: "2"}, {ZONE_LABEL: "b"}],
            [ZONE_LABEL],
            "label the other 1 first",
        ),
        ([*({ZONE_LABEL: zone} for zone in "ababa"), {}], [ZONE_LABEL], "5 of 6 nodes"),
        ([{ZONE_LABEL: zone, **KARPENTER} for zone in "ab"], [ZONE_LABEL], "can cost a node in each zone"),
        ([{ZONE_LABEL: "a", **KARPENTER}], [ZONE_LABEL], "can cost a node in each zone"),
        (
            [{ZONE_LABEL: rack[0], RACK_LABEL: rack, **KARPENTER} for rack in ("a1", "a2", "b1")],
            [ZONE_LABEL],
            "worth the cost",
        ),
    ],
)
def test_spread_section_proposes_only_usable_topology_keys(labels, expected_keys, expected_text):
    lines = render_spread_section(
        build_snapshot(*(builders.build_node(f"n{index}", node_labels) for index, node_labels in enumerate(labels))), []
    )
    constraints = parse_config_lines(lines).spread.levels
    assert (constraints and [constraint.topology_key for constraint in constraints]) == expected_keys
    assert expected_text in "\n".join(lines)


def build_operator_workload(kind, name, labels):
    replicas = [PodSummary("n1", {})] * 2
    return LiveWorkload(
        "example.com/v1",
        kind,
        "shop",
        name,
        WorkloadSource.from_manifest(builders.build_pod("p", "shop")),
        replicas,
        shared_labels=labels,
    )


@pytest.mark.parametrize(
    "text", ["x\nmode: observe", "x\u2028mode: observe", "x\x85y\x1b[2J\ufeff", "a: [b, #c", "é " * 300]
)
def test_spread_section_escapes_owner_name_and_kind(text):
    workloads = [
        build_operator_workload("Database", text, {"no": "1"}),
        build_operator_workload(text, "db", {"db": "db"}),
    ]
    assign_identifying_keys(workloads)
    lines = render_spread_section(build_snapshot(), workloads)
    assert all(line.isprintable() for line in lines)
    config = parse_config_lines(lines)
    assert (config.mode, config.spread.owners) == ("enforce", {"Database.example.com": ["no"]})


def test_spread_section_comments_out_jobs_and_owners_without_identifying_keys():
    job = builders.build_workload("Job", "crunch", "shop")
    job["spec"]["parallelism"] = 4
    workloads = [
        build_operator_workload("Queue", "q", {}),
        LiveWorkload("batch/v1", "Job", "shop", "crunch", WorkloadSource.from_manifest(job)),
    ]
    assign_identifying_keys(workloads)
    lines = render_spread_section(build_snapshot(), workloads)
    assert parse_config_lines(lines).spread.owners == {}
    assert "# Queue.example.com: [LABEL]" in "\n".join(lines)
    assert "# Job: [batch.kubernetes.io/job-name]" in "\n".join(lines)


def build_deployment(namespace, template_class="", pod_class=""):
    manifest = builders.build_workload("Deployment", "web", namespace, priorityClassName=template_class)
    return LiveWorkload(
        "apps/v1",
        "Deployment",
        namespace,
        "web",
        WorkloadSource.from_manifest(manifest),
        [PodSummary("n1", {}, priority_class=pod_class)],
    )


def compute_allowed_classes(workloads, namespace):
    classes = PriorityClasses(PriorityClass(ObjectMeta(name), 100) for name in ("old", "new"))
    return (
        PolicyResolver(parse_config_lines(render_priority_section(workloads, classes)))
        .get_policy(namespace, {})
        .allowed_classes
    )


def test_priority_section_allows_old_and_deleted_classes_in_namespaces_that_use_them():
    workloads = [build_deployment("shop", "new", "old"), build_deployment("bank", "gone"), build_deployment("blog")]
    assert [compute_allowed_classes(workloads, namespace) for namespace in ("shop", "bank", "blog")] == [
        ("new", "old"),
        ("gone",),
        (),
    ]


def test_priority_section_allows_class_cluster_wide_when_most_namespaces_use_it():
    assert compute_allowed_classes(
        [build_deployment("shop", "new"), build_deployment("bank", "new"), build_deployment("blog")], "later"
    ) == ("new",)


def test_priority_section_has_one_list_when_overrides_exceed_maximum():
    workloads = [build_deployment(f"team-{index}", f"class-{index}") for index in range(MAX_OVERRIDDEN_NAMESPACES + 1)]
    assert len(compute_allowed_classes(workloads, "team-0")) == len(workloads)
    assert compute_allowed_classes(workloads[1:], "team-1") == ("class-1",)
