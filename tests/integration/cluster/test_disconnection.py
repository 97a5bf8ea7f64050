"""The API server can call Podwright, but Podwright's watches receive nothing. These tests use the real timeouts."""

import time
from contextlib import ExitStack

from tests.support.cases import wait_for_limit_ranges
from tests.support.tcp_proxy import TcpProxy
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.cluster import cache, informer
from webhook.sandbox import builders


def test_disconnect_timeouts_sum_to_less_than_documented_minute():
    assert (
        informer.WATCH_TIMEOUT_SECONDS
        + informer._WATCH_GRACE_PERIOD_SECONDS
        + cache.DISCONNECT_TIMEOUT_SECONDS
        + cache.READ_TIMEOUT_SECONDS
        < 60
    )


def test_stale_cache_stops_causing_denials_and_recovers_when_traffic_is_dropped(kubernetes):
    with ExitStack() as stack:

        def write_proxied_kubeconfig(control_plane):
            control_plane.proxy = stack.enter_context(TcpProxy(control_plane.port))
            return control_plane.write_kubeconfig("proxied", control_plane.token, control_plane.proxy.port)

        cluster = stack.enter_context(WebhookCluster.start(kubernetes, kubeconfig_factory=write_proxied_kubeconfig))
        namespace, proxy = cluster.create_namespace(), cluster.control_plane.proxy
        cluster.api.create(builders.build_priority_class("standard", 1000))
        cluster.api.create(builders.build_limit_range("old", namespace, default={"memory": "2Gi"}))
        cluster.configure(priority={"default": "standard"}, limits={"defaults": {"limits": {"cpu": "2"}}})
        wait_until(lambda: cluster.try_dry_run_pod(namespace).body.get("spec", {}).get("priority") == 1000)

        proxy.drop_traffic(new_connections=True)
        disconnected_at = time.monotonic()
        cluster.api.delete("LimitRange", "old", namespace)
        cluster.api.create(builders.build_limit_range("new", namespace, max={"cpu": "1"}))
        wait_for_limit_ranges(cluster.control_plane)
        cluster.api.delete("PriorityClass", "standard")
        cluster.api.create(builders.build_priority_class("standard", 5))
        wait_until(lambda: "the integer value of priority (1000)" in cluster.try_dry_run_pod(namespace).message)

        def try_admit_with_warning():
            time.sleep(0.2)
            response = cluster.try_dry_run_pod(namespace)
            return response.ok and "LimitRange, PriorityClass" in str(response.warnings) and response

        response = wait_until(try_admit_with_warning, 90)
        print(f"denials ended {time.monotonic() - disconnected_at:.0f} s after the disconnection")
        assert response.warnings[0].startswith("cache/cut-off")
        assert (response.body["spec"]["priority"], get_applied_annotation(response.body)) == (0, "")
        assert response.body["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "1"}
        assert cluster.server.fetch_metric("podwright_cache_cut_off", kind="PriorityClass") == 1
        assert cluster.server.fetch_metric("podwright_decisions_total", rule="priority", outcome="skipped") > 0

        proxy.drop_traffic(new_connections=False)
        wait_until(
            lambda: (
                cluster.dry_run_pod(namespace)["spec"]["priority"] == 5
                and not cluster.try_dry_run_pod(namespace).warnings
            )
        )
        assert cluster.server.fetch_metric("podwright_cache_cut_off", kind="PriorityClass") == 0
