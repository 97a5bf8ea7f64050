import asyncio
from types import SimpleNamespace

from tests.support.admission import build_resolver, build_snapshot
from tests.support.fake_clock import run_ready_tasks, use_fake_clock
from tests.support.placement import build_workload_on_nodes
from tests.unit.controllers.replica import FakeReplica
from webhook.controllers.upkeep import base
from webhook.controllers.upkeep.base import WorkloadController
from webhook.controllers.upkeep.order import OrderController
from webhook.controllers.upkeep.report import ReportController
from webhook.placement.hard_rules import HardRule, HardRuleKind
from webhook.sandbox import builders


def test_find_unmutated_pods_yields_to_other_tasks_between_templates(monkeypatch):
    workload = build_workload_on_nodes("a00")
    workload.pods = [
        build_workload_on_nodes("a00", name=f"web{index}", labels={"id": str(index)}).pods[0] for index in range(5)
    ]
    context = SimpleNamespace(
        snapshot=build_snapshot(builders.build_priority_class("standard", 100)),
        resolver=build_resolver(priority={"default": "standard"}),
    )
    steps, find_unapplied_rules = [], base.find_unapplied_rules

    def record_evaluation(*args):
        steps.append("template")
        asyncio.get_running_loop().call_soon(steps.append, "other task")
        return find_unapplied_rules(*args)

    monkeypatch.setattr(base, "find_unapplied_rules", record_evaluation)
    rules_by_pod = asyncio.run(WorkloadController.find_unmutated_pods(SimpleNamespace(context=context), workload))
    assert list(rules_by_pod.values()) == [{"priority"}] * 5
    assert steps == ["template", "other task"] * 5


@use_fake_clock
async def test_pod_index_is_shared_and_cleared_when_controllers_stop(server):
    def put_pod(name):
        server.put_object(builders.build_pod(name, "shop", labels={"app": "web"}))

    def list_selected_names():
        rule = HardRule(HardRuleKind.ANTI_AFFINITY, "zone", {"matchLabels": {"app": "web"}}, ("shop",))
        return sorted(pod.name for pod in replica.context.pod_index.find_selected_pods(rule))

    put_pod("first")
    replica = await FakeReplica(
        server, ReportController, OrderController, config={"upkeep": {"action": "order"}}
    ).start()
    assert list_selected_names() == ["first"]
    put_pod("second")
    await run_ready_tasks()
    assert list_selected_names() == ["first", "second"]
    await replica.set_leadership(False)
    server.delete_object(server.get_object("Pod", "first", "shop"))
    await replica.set_leadership(True)
    assert list_selected_names() == ["second"]
    await replica.cancel()
