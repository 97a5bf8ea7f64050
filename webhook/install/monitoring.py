"""The ServiceMonitor and the PrometheusRule for the Prometheus Operator."""

from importlib.resources import files

import yaml

from webhook.api.meta import Manifest
from webhook.install.names import APP_LABELS
from webhook.install.parameters import InstallParameters

# A Prometheus rule file, which is also a valid PrometheusRule spec.
ALERT_RULES_FILE = files("webhook.install") / "alerts.yaml"


def build_prometheus_operator_objects(parameters: InstallParameters) -> list[Manifest]:
    # Without honorLabels, Prometheus renames the gauges' `namespace` label to `exported_namespace`.
    monitor_spec = {"selector": {"matchLabels": APP_LABELS}, "endpoints": [{"port": "metrics", "honorLabels": True}]}
    manifests = [
        parameters.build_namespaced_object("ServiceMonitor", spec=monitor_spec),
        parameters.build_namespaced_object("PrometheusRule", spec=yaml.safe_load(ALERT_RULES_FILE.read_bytes())),
    ]
    for manifest in manifests:
        manifest["metadata"]["labels"] = parameters.monitoring_labels
    return manifests
