import asyncio

from tests.support.fake_clock import use_fake_clock
from tests.support.placement import build_affinity
from tests.unit.controllers.upkeep.cluster import put_ready_pods, start_replica
from webhook.api.selectors import ZONE_LABEL
from webhook.controllers.upkeep.report import ReportController


@use_fake_clock
async def test_skewed_count_follows_hard_rule_of_another_workload(server):
    put_ready_pods(server, "web", "a1", "a1")
    replica = await start_replica(server, ReportController, action="report")
    await asyncio.sleep(5)
    assert replica.get_metric("workloads_skewed") == 1
    [other_pod] = put_ready_pods(server, "other", "b1", **build_affinity("podAntiAffinity", ZONE_LABEL, app="web"))
    await asyncio.sleep(61)
    assert replica.get_metric("workloads_skewed") == 0
    server.delete_object(other_pod)
    await asyncio.sleep(61)
    assert replica.get_metric("workloads_skewed") == 1
