import logging

from tests.support.fake_clock import advance_to, use_fake_clock
from webhook.api.meta import ObjectRef
from webhook.controllers.upkeep.evacuation_log import EvacuationLog

WEB, DATABASE = ObjectRef("Deployment", "shop", "web"), ObjectRef("StatefulSet", "shop", "db")


@use_fake_clock
async def test_log_names_every_blocked_pod_and_repeats_no_line(caplog):
    caplog.set_level(logging.INFO)
    evacuation_log, member_names = EvacuationLog(), [f"db-{ordinal}" for ordinal in range(8)]
    for seconds in (10, 20):
        evacuation_log.record_pods(WEB, ["web-0"])
        evacuation_log.record_pods(DATABASE, member_names)
        evacuation_log.record_skip(WEB, "it is paused", is_temporary=True)
        assert evacuation_log.record_skip(DATABASE, "it has no budget left") is (seconds == 10)
        await advance_to(seconds)
    evacuation_log.clear_skip(DATABASE)
    await advance_to(30)
    for ref in (WEB, DATABASE):
        evacuation_log.record_pods(ref, [])
    assert not evacuation_log.record_skip(WEB, "its namespace is exempt")
    await advance_to(40)
    assert caplog.messages == [
        "Deployment shop/web: waiting to evacuate pod web-0: it is paused",
        f"StatefulSet shop/db: cannot evacuate pod {', '.join(member_names)}: it has no budget left",
        "evacuation: 9 pods left on tainted nodes, 8 cannot be moved",
        "evacuation: 9 pods left on tainted nodes, 0 cannot be moved",
        "evacuation: no pod is left on tainted nodes",
    ]
