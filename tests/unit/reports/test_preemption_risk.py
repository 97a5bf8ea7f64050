"""Tests of the preemption risk that a default class causes, for running workloads and for a config alone."""

import pytest

from tests.support.admission import build_resolver, build_snapshot
from webhook.admission.checks.config import check_config
from webhook.reports.analysis.preemption_risk import check_preemption_risk
from webhook.reports.live.workloads import LiveWorkload, PodSummary, WorkloadSource
from webhook.sandbox import builders

CLASSES = [
    builders.build_priority_class("low", 10),
    builders.build_priority_class("gold", 1000),
    builders.build_priority_class("non-preempting", 1000, preemptionPolicy="Never"),
]
GOLD_DEFAULT = {"priority": {"default": "gold"}}
GOLD_IN_BANK = {"overrides": [{"namespaces": ["bank"], **GOLD_DEFAULT}]}
LOW_IN_SHOP = GOLD_DEFAULT | {"overrides": [{"namespaces": ["shop"], "priority": {"default": "low"}}]}
OBSERVE_IN_SHOP = GOLD_DEFAULT | {"overrides": [{"namespaces": ["shop"], "mode": "observe"}]}


def build_workload(namespace, *priorities, kind="StatefulSet", name="db", **spec):
    replicas = [PodSummary("n1", {}, priority) for priority in priorities]
    return LiveWorkload(
        "apps/v1",
        kind,
        namespace,
        name,
        WorkloadSource.from_manifest(builders.build_workload(kind, name, namespace, **spec)),
        replicas,
    )


def build_class_snapshot(global_default=None):
    return build_snapshot(
        *CLASSES,
        *(
            [builders.build_priority_class("global-default", global_default, globalDefault=True)]
            if global_default
            else []
        ),
    )


@pytest.mark.parametrize(
    ("workload", "config", "global_default", "expected_at_risk"),
    [
        pytest.param(build_workload("kube-system", 0), {}, None, False, id="no default"),
        pytest.param(build_workload("kube-system", 0), GOLD_DEFAULT, None, True, id="exempt"),
        pytest.param(build_workload("kube-system"), GOLD_DEFAULT, None, True, id="exempt, with no pod yet"),
        pytest.param(
            build_workload("kube-system", 0),
            {"priority": {"default": "non-preempting"}},
            None,
            False,
            id="never preempts",
        ),
        pytest.param(build_workload("kube-system", 0), {"priority": {"default": "x"}}, None, False, id="no such class"),
        pytest.param(build_workload("kube-system", 1000), GOLD_DEFAULT, 1000, False, id="at the globalDefault"),
        pytest.param(build_workload("kube-system", 0), GOLD_DEFAULT, 1000, True, id="older than the globalDefault"),
        pytest.param(build_workload("kube-system", 5), GOLD_DEFAULT, 5, True, id="globalDefault too low"),
        pytest.param(
            build_workload("kube-system", 10, priorityClassName="low"), GOLD_DEFAULT, None, False, id="names a class"
        ),
        pytest.param(build_workload("shop", 1000, 0), GOLD_DEFAULT, None, True, id="one older pod"),
        pytest.param(build_workload("shop", 1000), GOLD_DEFAULT, None, False, id="restarted"),
        pytest.param(build_workload("shop"), GOLD_DEFAULT, None, False, id="enforced, with no pod yet"),
        pytest.param(build_workload("shop"), OBSERVE_IN_SHOP, None, True, id="observed"),
        pytest.param(build_workload("shop", 10), LOW_IN_SHOP, None, False, id="has a lower namespace default"),
        pytest.param(build_workload("shop", 0), LOW_IN_SHOP, None, True, id="below its namespace default"),
        pytest.param(build_workload("shop", 0), GOLD_IN_BANK, None, True, id="no namespace default"),
        pytest.param(build_workload("shop", 5), GOLD_IN_BANK, 5, False, id="has a lower globalDefault"),
    ],
)
def test_preemption_risk_is_reported_only_for_unprotected_workloads(workload, config, global_default, expected_at_risk):
    assert (
        bool(check_preemption_risk([workload], build_class_snapshot(global_default), build_resolver(**config)))
        == expected_at_risk
    )


def test_preemption_risk_lists_daemon_sets_before_truncating_other_kinds():
    kinds = ["Deployment"] * 3 + ["DaemonSet"] * 7
    workloads = [build_workload("shop", 0, kind=kind, name=f"w{index}") for index, kind in enumerate(kinds)]
    [finding] = check_preemption_risk(workloads, build_class_snapshot(), build_resolver(mode="observe", **GOLD_DEFAULT))
    assert finding.message.startswith(
        'with mode: enforce, pods that get "gold" (1000) from priority.default may preempt'
    )
    assert finding.message.endswith("DaemonSet shop/w8, DaemonSet shop/w9 and 3 more")


@pytest.mark.parametrize(
    ("config", "global_default", "expected_ids"),
    [
        ({}, None, []),
        (GOLD_DEFAULT, None, ["priority/outranks"]),
        (GOLD_DEFAULT, 999, ["priority/outranks"]),
        (GOLD_DEFAULT, 1000, []),
        (GOLD_IN_BANK, None, ["priority/outranks"]),
        (GOLD_DEFAULT | {"mode": "observe"}, None, []),
        ({"priority": {"default": "non-preempting"}}, None, []),
        ({"priority": {"default": "glod"}, "mode": "observe"}, None, ["priority/default-missing"]),
    ],
)
def test_check_config_reports_preemption_risk_from_classes_alone(config, global_default, expected_ids):
    assert [
        finding.id for finding in check_config(build_resolver(**config), build_class_snapshot(global_default)).findings
    ] == expected_ids
