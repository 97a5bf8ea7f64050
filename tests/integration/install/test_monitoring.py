"""The alert rules and the dashboard, on a real Prometheus that scrapes a real server."""

import http.client
import json
import re
import time
from urllib.parse import urlencode

import pytest
import yaml

from tests.support import tools
from tests.support.paths import REPOSITORY_ROOT
from tests.support.wait import wait_until
from tests.support.webhook_cluster import get_applied_annotation
from webhook.documents.serializer import dump_yaml
from webhook.install.monitoring import ALERT_RULES_FILE
from webhook.sandbox import builders
from webhook.sandbox.processes import ChildProcess, allocate_port

MONITORING_DIRECTORY = REPOSITORY_ROOT / "manifests/monitoring"
PANELS = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
ALERT_RULES = [rule for group in yaml.safe_load(ALERT_RULES_FILE.read_text())["groups"] for rule in group["rules"]]


class Prometheus:
    def __init__(self, directory, metrics_port):
        self._port = allocate_port()
        scrape_config = {"job_name": "podwright", "static_configs": [{"targets": [f"127.0.0.1:{metrics_port}"]}]}
        # Use the real rules, but make them fire after one second instead of minutes.
        rules_text = (MONITORING_DIRECTORY / "alerts.yaml").read_text()
        (directory / "alerts.yaml").write_text(re.sub(r"for: \w+", "for: 1s", rules_text))
        settings = {
            "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
            "rule_files": [str(directory / "alerts.yaml")],
            "scrape_configs": [scrape_config],
        }
        (directory / "prometheus.yaml").write_text(dump_yaml([settings]))
        flags = (f"--config.file={directory}/prometheus.yaml", f"--storage.tsdb.path={directory}/series")
        address_flag = f"--web.listen-address=127.0.0.1:{self._port}"
        self.child = ChildProcess([tools.ensure_prometheus(), *flags, address_flag], directory / "prometheus.log")

    def fetch_data(self, path, **query):
        """Return the `data` field of the response from /api/v1/`path`, or an empty dict if the request fails."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=10)
        try:
            connection.request("GET", f"/api/v1/{path}?{urlencode(query)}")
            response = connection.getresponse()
            return json.loads(response.read())["data"] if response.status == 200 else {}
        except OSError:
            return {}
        finally:
            connection.close()

    def list_firing_alerts(self):
        return {
            alert["labels"]["alertname"] for alert in self.fetch_data("alerts")["alerts"] if alert["state"] == "firing"
        }


@pytest.fixture(scope="module")
def prometheus(cluster):
    instance = Prometheus(cluster.control_plane.directory, cluster.server.metrics_port)
    try:
        instance.child.wait_until(lambda: instance.fetch_data("query", query="podwright_ready == 1").get("result"))
        yield instance
    finally:
        instance.child.kill()


def test_dashboard_queries_return_data(cluster, prometheus):
    cluster.configure(limits={"defaults": {"requests": {"cpu": "10m"}}})
    cluster.dry_run_pod("default")
    for panel in PANELS:
        query = panel["targets"][0]["expr"].replace("$__rate_interval", "1m")
        wait_until(lambda query=query: prometheus.fetch_data("query", query=query).get("result"))


def test_alerts_use_exported_metrics_and_both_are_documented(cluster):
    exported_metrics = set(re.findall(r"^podwright_\w+", cluster.server.probe("/metrics")[1], re.MULTILINE))
    assert {name for alert in ALERT_RULES for name in re.findall(r"podwright_\w+", alert["expr"])} <= exported_metrics
    documented_names = set(re.findall(r"`(\w+)`", (REPOSITORY_ROOT / "docs/monitoring.md").read_text()))
    assert {re.sub("_(bucket|count|sum)$", "", name) for name in exported_metrics} <= documented_names
    assert {alert["alert"] for alert in ALERT_RULES} <= documented_names


def test_alerts_fire_after_outage_until_unmutated_pod_is_deleted(cluster, prometheus):
    cluster.configure(limits={"defaults": {"requests": {"cpu": "10m"}}})
    cluster.unregister_webhooks()
    wait_until(lambda: prometheus.list_firing_alerts() == {"PodwrightNotRegistered"})
    cluster.server.child.kill()
    assert not get_applied_annotation(cluster.api.create(builders.build_pod("unmutated", "default")))
    wait_until(lambda: prometheus.list_firing_alerts() == {"PodwrightDown"})

    restart_time = time.monotonic()
    cluster.server.start()
    cluster.server.register_webhooks(cluster.control_plane)
    wait_until(lambda: cluster.server.fetch_metric("podwright_pods_missed") == 1, 60)
    print(f"the pod was counted {time.monotonic() - restart_time:.1f} s after the server's start")
    wait_until(lambda: prometheus.list_firing_alerts() == {"PodwrightPodsMissed"})
    cluster.api.delete("Pod", "unmutated", "default")
    wait_until(lambda: prometheus.list_firing_alerts() == set())


def test_alerts_fire_only_when_component_fails(cluster, prometheus):
    [group] = prometheus.fetch_data("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(ALERT_RULES)
    wait_until(lambda: prometheus.list_firing_alerts() == set())

    cluster.api.delete("ConfigMap", "podwright", "podwright")
    (cluster.server.tls_dir / "tls.key").write_text("invalid")
    expected = {"PodwrightConfigInvalid", "PodwrightCertificateUnusable"}
    wait_until(lambda: prometheus.list_firing_alerts() == expected)

    cluster.control_plane.api_server.kill()
    wait_until(lambda: prometheus.list_firing_alerts() == expected | {"PodwrightCacheStale", "PodwrightNoLeader"})

    cluster.server.child.kill()
    wait_until(lambda: prometheus.list_firing_alerts() == {"PodwrightDown"})
