"""The server's Deployment, PriorityClass, Service, PodDisruptionBudget and NetworkPolicy."""

from webhook.api.meta import Manifest
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.install.names import (
    APP_LABELS,
    APP_NAME,
    CLIENT_CA_CONFIG_MAP_NAME,
    METRICS_PORT,
    MOUNTED_SECRET_NAME,
    SERVICE_PORT,
    WEBHOOK_PORT,
)
from webhook.install.parameters import (
    FEATURE_MUTUAL_TLS,
    FEATURE_STAND_IN,
    TLS_SELF_MANAGED,
    InstallParameters,
    build_cluster_object,
    omit_empty_fields,
)

# The highest user-definable priority. Some managed clusters allow the system classes only with a ResourceQuota.
SERVER_PRIORITY = 1_000_000_000
# The component label distinguishes the server's pods from other pods that have APP_LABELS.
SERVER_POD_LABELS = {**APP_LABELS, "app.kubernetes.io/component": "webhook"}
_POD_SELECTOR = {"matchLabels": SERVER_POD_LABELS}


def build_server_priority_class() -> Manifest:
    return build_cluster_object(
        "PriorityClass", value=SERVER_PRIORITY, description="Only for the pods of Podwright itself."
    )


def build_service(parameters: InstallParameters) -> Manifest:
    ports = [
        {"name": "https", "port": SERVICE_PORT, "targetPort": "https"},
        {"name": "metrics", "port": METRICS_PORT, "targetPort": "metrics"},
    ]
    return parameters.build_namespaced_object("Service", spec={"selector": SERVER_POD_LABELS, "ports": ports})


def build_deployment(parameters: InstallParameters) -> Manifest:
    metadata = omit_empty_fields(
        labels=parameters.pod_labels | SERVER_POD_LABELS, annotations=parameters.pod_annotations
    )
    # With hostNetwork, a surge pod would need a spare node, since the old pods hold the ports on theirs.
    max_unavailable, max_surge = (1, 0) if parameters.host_network else (0, 1)
    spec = {
        "replicas": parameters.replicas,
        "selector": _POD_SELECTOR,
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxUnavailable": max_unavailable, "maxSurge": max_surge},
        },
        "template": {"metadata": metadata, "spec": _build_pod_spec(parameters)},
    }
    return parameters.build_namespaced_object("Deployment", spec=spec)


def build_disruption_budget(parameters: InstallParameters) -> Manifest:
    # An unhealthy replica must not block a node drain.
    spec = {"selector": _POD_SELECTOR, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return parameters.build_namespaced_object("PodDisruptionBudget", spec=spec)


def build_network_policy(parameters: InstallParameters) -> Manifest:
    """Return a NetworkPolicy that limits API server traffic only by port, since no selector can match that server."""
    spec = {
        "podSelector": _POD_SELECTOR,
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [
            {"ports": _build_tcp_ports(parameters.webhook_port)},
            {"from": [{"namespaceSelector": {}}], "ports": _build_tcp_ports(parameters.metrics_port)},
        ],
        "egress": [{"ports": _build_tcp_ports(443, 6443, 8443)}],
    }
    return parameters.build_namespaced_object("NetworkPolicy", spec=spec)


def _build_pod_spec(parameters: InstallParameters) -> Manifest:
    arguments = ["serve", "--namespace", parameters.namespace]
    if parameters.webhook_port != WEBHOOK_PORT:
        arguments.append(f"--port={parameters.webhook_port}")
    if parameters.metrics_port != METRICS_PORT:
        arguments.append(f"--metrics-port={parameters.metrics_port}")
    volumes: dict[str, Manifest] = {}
    if TLS_SELF_MANAGED not in parameters.features:
        arguments.append("--tls-dir=/etc/podwright/tls")
        volumes["tls"] = {"secret": {"secretName": MOUNTED_SECRET_NAME}}
    if FEATURE_MUTUAL_TLS in parameters.features:
        arguments.append("--client-ca=/etc/podwright/client-ca/ca.crt")
        volumes["client-ca"] = {"configMap": {"name": CLIENT_CA_CONFIG_MAP_NAME}}
    has_priority = FEATURE_STAND_IN in parameters.features and not parameters.priority_class_name
    return {
        "serviceAccountName": APP_NAME,
        "priorityClassName": parameters.priority_class_name or APP_NAME,
        # With the Priority plugin disabled, no admission step would set this for the first replica.
        **({"priority": SERVER_PRIORITY} if has_priority else {}),
        **({"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"} if parameters.host_network else {}),
        "enableServiceLinks": False,
        # runAsUser is unset, so the UID comes from the image or from the platform, as on OpenShift.
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "affinity": _build_affinity(parameters.affinity),
        "topologySpreadConstraints": _build_spread_constraints(parameters.topology_spread_constraints),
        "containers": [_build_container(parameters, arguments, list(volumes))],
        **omit_empty_fields(
            volumes=[{"name": name, **source} for name, source in volumes.items()],
            imagePullSecrets=parameters.image_pull_secrets,
            nodeSelector=parameters.node_selector,
            tolerations=parameters.tolerations,
        ),
    }


def _build_container(parameters: InstallParameters, arguments: list[str], volume_names: list[str]) -> Manifest:
    mounts = [{"name": name, "mountPath": f"/etc/podwright/{name}", "readOnly": True} for name in volume_names]
    return {
        "name": APP_NAME,
        "image": parameters.image,
        "args": arguments,
        "ports": [
            {"name": "https", "containerPort": parameters.webhook_port},
            {"name": "metrics", "containerPort": parameters.metrics_port},
        ],
        "readinessProbe": _build_probe("/readyz", period_seconds=2, failure_threshold=3),
        # Tolerate 60 s of failures: a restart clears the caches, which cannot sync while the API server is down.
        "livenessProbe": _build_probe("/healthz", period_seconds=10, failure_threshold=6),
        "resources": parameters.resources,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        **omit_empty_fields(volumeMounts=mounts),
    }


def _build_affinity(affinity: Manifest) -> Manifest:
    """Return `affinity`. Unless it has a required node affinity, add one that excludes Windows nodes."""
    non_windows_term = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "NotIn", "values": ["windows"]}]}
    default = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [non_windows_term]}}
    return affinity | {"nodeAffinity": default | affinity.get("nodeAffinity", {})}


def _build_spread_constraints(constraints: list[Manifest]) -> list[Manifest]:
    """Return `constraints` with the server's pods as their default selector, or the default constraints if empty."""
    # Unlike anti-affinity, a DoNotSchedule constraint still schedules all replicas on a single-node cluster.
    return [{"labelSelector": _POD_SELECTOR} | constraint for constraint in constraints] or [
        _build_spread_constraint(HOSTNAME_LABEL, "DoNotSchedule"),
        _build_spread_constraint(ZONE_LABEL, "ScheduleAnyway"),
    ]


def _build_spread_constraint(topology_key: str, when_unsatisfiable: str) -> Manifest:
    return {
        "topologyKey": topology_key,
        "maxSkew": 1,
        "whenUnsatisfiable": when_unsatisfiable,
        "nodeTaintsPolicy": "Honor",
        "labelSelector": _POD_SELECTOR,
        "matchLabelKeys": ["pod-template-hash"],
    }


def _build_probe(path: str, *, period_seconds: int, failure_threshold: int) -> Manifest:
    timing = {"periodSeconds": period_seconds, "timeoutSeconds": 3, "failureThreshold": failure_threshold}
    return {"httpGet": {"path": path, "port": "metrics"}, **timing}


def _build_tcp_ports(*ports: int) -> list[Manifest]:
    return [{"protocol": "TCP", "port": port} for port in ports]
