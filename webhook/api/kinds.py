"""The API version, resource name and scope of each kind that Podwright reads or writes."""

from typing import NamedTuple
from urllib.parse import quote


class ApiResource(NamedTuple):
    api_version: str
    plural: str
    namespaced: bool

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


_ADMISSION_API_VERSION = "admissionregistration.k8s.io/v1"
_RBAC_API_VERSION = "rbac.authorization.k8s.io/v1"

API_RESOURCES = {
    "Certificate": ApiResource("cert-manager.io/v1", "certificates", True),
    "ClusterRole": ApiResource(_RBAC_API_VERSION, "clusterroles", False),
    "ClusterRoleBinding": ApiResource(_RBAC_API_VERSION, "clusterrolebindings", False),
    "ConfigMap": ApiResource("v1", "configmaps", True),
    "CronJob": ApiResource("batch/v1", "cronjobs", True),
    "DaemonSet": ApiResource("apps/v1", "daemonsets", True),
    "Deployment": ApiResource("apps/v1", "deployments", True),
    "EndpointSlice": ApiResource("discovery.k8s.io/v1", "endpointslices", True),
    "Event": ApiResource("v1", "events", True),
    "HorizontalPodAutoscaler": ApiResource("autoscaling/v2", "horizontalpodautoscalers", True),
    "Issuer": ApiResource("cert-manager.io/v1", "issuers", True),
    "Job": ApiResource("batch/v1", "jobs", True),
    "Lease": ApiResource("coordination.k8s.io/v1", "leases", True),
    "LimitRange": ApiResource("v1", "limitranges", True),
    "MutatingWebhookConfiguration": ApiResource(_ADMISSION_API_VERSION, "mutatingwebhookconfigurations", False),
    "Namespace": ApiResource("v1", "namespaces", False),
    "NetworkPolicy": ApiResource("networking.k8s.io/v1", "networkpolicies", True),
    "Node": ApiResource("v1", "nodes", False),
    "PersistentVolume": ApiResource("v1", "persistentvolumes", False),
    "PersistentVolumeClaim": ApiResource("v1", "persistentvolumeclaims", True),
    "Pod": ApiResource("v1", "pods", True),
    "PodDisruptionBudget": ApiResource("policy/v1", "poddisruptionbudgets", True),
    "PriorityClass": ApiResource("scheduling.k8s.io/v1", "priorityclasses", False),
    "PrometheusRule": ApiResource("monitoring.coreos.com/v1", "prometheusrules", True),
    "ReplicaSet": ApiResource("apps/v1", "replicasets", True),
    "ReplicationController": ApiResource("v1", "replicationcontrollers", True),
    "ResourceQuota": ApiResource("v1", "resourcequotas", True),
    "Role": ApiResource(_RBAC_API_VERSION, "roles", True),
    "RoleBinding": ApiResource(_RBAC_API_VERSION, "rolebindings", True),
    "RuntimeClass": ApiResource("node.k8s.io/v1", "runtimeclasses", False),
    "Secret": ApiResource("v1", "secrets", True),
    "Service": ApiResource("v1", "services", True),
    "ServiceAccount": ApiResource("v1", "serviceaccounts", True),
    "ServiceMonitor": ApiResource("monitoring.coreos.com/v1", "servicemonitors", True),
    "StatefulSet": ApiResource("apps/v1", "statefulsets", True),
    "DeviceClass": ApiResource("resource.k8s.io/v1", "deviceclasses", False),
    "StorageClass": ApiResource("storage.k8s.io/v1", "storageclasses", False),
    "ValidatingAdmissionPolicy": ApiResource(_ADMISSION_API_VERSION, "validatingadmissionpolicies", False),
    "ValidatingAdmissionPolicyBinding": ApiResource(_ADMISSION_API_VERSION, "validatingadmissionpolicybindings", False),
    "ValidatingWebhookConfiguration": ApiResource(_ADMISSION_API_VERSION, "validatingwebhookconfigurations", False),
}


def build_api_path(kind: str, namespace: str = "", name: str = "") -> str:
    """Return the URL path of the object `name`, or of the collection if `name` is empty."""
    resource = API_RESOURCES[kind]
    segments = ["apis" if resource.group else "api", resource.api_version]
    if namespace and resource.namespaced:
        segments += ["namespaces", quote(namespace, safe="")]
    return "/" + "/".join([*segments, resource.plural, *([quote(name, safe="")] if name else [])])


def build_type_meta(kind: str) -> dict[str, str]:
    return {"apiVersion": API_RESOURCES[kind].api_version, "kind": kind}
