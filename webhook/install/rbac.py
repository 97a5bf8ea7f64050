"""The RBAC permissions of the server and of tenants.

The server's roles and the table in docs/security.md are generated from SERVER_PERMISSIONS.
"""

from typing import NamedTuple

from webhook.api.kinds import API_RESOURCES
from webhook.api.meta import Manifest
from webhook.install.admission_policy import ADMISSION_POLICY_NAME
from webhook.install.names import (
    APP_NAME,
    MUTATING_CONFIGURATION_NAME,
    PLACEHOLDER_NAME,
    SELF_MANAGED_SECRET_NAME,
    TENANT_ROLE_NAME,
    UPKEEP_NAME,
    VALIDATING_CONFIGURATION_NAME,
)
from webhook.install.parameters import (
    FEATURE_HARD_SPREAD,
    FEATURE_HOST_IPS,
    FEATURE_HOST_LIMITS,
    FEATURE_UPKEEP_MOVE,
    FEATURE_UPKEEP_ORDER,
    FEATURE_UPKEEP_REPORT,
    TLS_SELF_MANAGED,
    UPKEEP_FEATURES,
    InstallParameters,
    build_cluster_object,
    omit_empty_fields,
)
from webhook.install.pod_policy import build_pod_policy_objects
from webhook.policy.config import CONFIG_MAP_NAME


class Permission(NamedTuple):
    """One RBAC rule. `kind` may end with a subresource, as in "Pod/status", and `verbs` is space-separated."""

    kind: str
    verbs: str
    reason: str
    # Limits the rule to one object. RBAC can limit `create` by name only for server-side apply.
    resource_name: str = ""
    # If True, the rule applies only in the install namespace.
    namespaced: bool = False
    # The feature that requires the rule. Empty if it is always required.
    feature: str = ""

    @property
    def policy_rule(self) -> Manifest:
        kind, slash, subresource = self.kind.partition("/")
        resource = API_RESOURCES[kind]
        names = {"resourceNames": [self.resource_name]} if self.resource_name else {}
        return {
            "apiGroups": [resource.group],
            "resources": [resource.plural + slash + subresource],
            **names,
            "verbs": self.verbs.split(),
        }

    def to_scoped_rule(self, install_namespace: str) -> tuple[Manifest, str]:
        """Return the PolicyRule and the namespace in which it is granted, which is empty for the whole cluster."""
        return self.policy_rule, install_namespace if self.namespaced else ""


def get_role_name(feature: str) -> str:
    """Return the role for `feature`. `upkeep` and each `hosts` feature have a role that exists only while enabled."""
    if feature in UPKEEP_FEATURES:
        return UPKEEP_NAME
    return f"{APP_NAME}-{feature.replace('.', '-')}" if feature in (FEATURE_HOST_LIMITS, FEATURE_HOST_IPS) else APP_NAME


SERVER_PERMISSIONS = (
    Permission("PriorityClass", "list watch", "resolve a class to its integer"),
    Permission("LimitRange", "list watch", "default and validate resources"),
    Permission("Namespace", "get list watch", "match `namespaceSelector`"),
    Permission("Node", "list watch", "find the topology keys of the nodes"),
    Permission("DeviceClass", "list", "recognize extended resources that DRA provides"),
    Permission("ResourceQuota", "list watch", "skip a default or a mirror pod mutation that a quota would deny"),
    Permission("StatefulSet", "get list watch", "spread its pods by its selector"),
    Permission("ReplicaSet", "get list watch", "spread its pods by its selector"),
    Permission("ReplicationController", "get list watch", "spread its pods by its selector"),
    Permission(
        "PersistentVolumeClaim",
        "get",
        "relax a hard constraint for a pod with a bound claim",
        feature=FEATURE_HARD_SPREAD,
    ),
    Permission("StorageClass", "get", "read a claim's `volumeBindingMode`", feature=FEATURE_HARD_SPREAD),
    Permission(
        "ValidatingAdmissionPolicy", "get list watch create patch delete", "reconcile the policy", ADMISSION_POLICY_NAME
    ),
    Permission(
        "ValidatingAdmissionPolicyBinding",
        "list watch create patch delete",
        "reconcile its binding",
        ADMISSION_POLICY_NAME,
    ),
    Permission(
        "ValidatingWebhookConfiguration", "list watch", "set it as the policy's owner", VALIDATING_CONFIGURATION_NAME
    ),
    Permission("MutatingWebhookConfiguration", "list watch", "detect its deletion", MUTATING_CONFIGURATION_NAME),
    Permission(
        "ValidatingWebhookConfiguration",
        "patch",
        "write `caBundle`",
        VALIDATING_CONFIGURATION_NAME,
        feature=TLS_SELF_MANAGED,
    ),
    Permission(
        "MutatingWebhookConfiguration",
        "patch",
        "write `caBundle`",
        MUTATING_CONFIGURATION_NAME,
        feature=TLS_SELF_MANAGED,
    ),
    Permission("ConfigMap", "list watch", "read the config", CONFIG_MAP_NAME, namespaced=True),
    Permission("Lease", "get create patch update", "elect the leader", APP_NAME, namespaced=True),
    Permission("ServiceAccount", "get", "set it as the owner of the Lease and the Secret", APP_NAME, namespaced=True),
    Permission(
        "Secret",
        "get list watch create patch update",
        "store the certificates",
        SELF_MANAGED_SECRET_NAME,
        namespaced=True,
        feature=TLS_SELF_MANAGED,
    ),
    Permission(
        "Pod", "list watch create delete", "reconcile placeholders", namespaced=True, feature=FEATURE_HOST_LIMITS
    ),
    Permission(
        "Pod/status",
        "patch",
        "nominate a pending placeholder to its node",
        namespaced=True,
        feature=FEATURE_HOST_LIMITS,
    ),
    Permission(
        "PriorityClass", "create patch delete", "reconcile their class", PLACEHOLDER_NAME, feature=FEATURE_HOST_LIMITS
    ),
    Permission(
        "ClusterRole",
        "get",
        "set it as the owner of that class",
        get_role_name(FEATURE_HOST_LIMITS),
        feature=FEATURE_HOST_LIMITS,
    ),
    Permission(
        "Pod",
        "list watch delete",
        "track host ports in use; delete a pod that is unschedulable on its assigned node",
        feature=FEATURE_HOST_IPS,
    ),
    Permission(
        "Lease", "get list watch create update delete", "reserve host ports", namespaced=True, feature=FEATURE_HOST_IPS
    ),
    Permission("Pod", "list watch", "measure skew, and count unmutated pods", feature=FEATURE_UPKEEP_REPORT),
    Permission("Deployment", "list watch", "group pods into workloads", feature=FEATURE_UPKEEP_REPORT),
    Permission("PersistentVolumeClaim", "get", "find a claim's volume", feature=FEATURE_UPKEEP_REPORT),
    Permission("PersistentVolume", "get", "find the domains that a pod can use", feature=FEATURE_UPKEEP_REPORT),
    Permission("Pod", "patch", "write deletion costs; with `move`, hand over a standby", feature=FEATURE_UPKEEP_ORDER),
    Permission(
        "StorageClass",
        "get",
        "check whether a new StatefulSet pod's volume constrains its node",
        feature=FEATURE_UPKEEP_ORDER,
    ),
    Permission(
        "Pod/eviction", "create", "check disruption budgets, and evict a standby or a pod", feature=FEATURE_UPKEEP_MOVE
    ),
    Permission("Pod", "get create", "read the pods of a move, and create its standby", feature=FEATURE_UPKEEP_MOVE),
    Permission(
        "Pod",
        "delete",
        "change a standby's owners under OwnerReferencesPermissionEnforcement; the policy denies a deletion",
        feature=FEATURE_UPKEEP_MOVE,
    ),
    Permission(
        "Deployment",
        "get",
        "check whether a new pod replaces an evicted one (`upkeep.evictFirst`)",
        feature=FEATURE_UPKEEP_MOVE,
    ),
    Permission("PodDisruptionBudget", "list", "skip an evacuation that a budget forbids", feature=FEATURE_UPKEEP_MOVE),
    Permission(
        "HorizontalPodAutoscaler", "list", "skip a move that would cause a scale-up", feature=FEATURE_UPKEEP_MOVE
    ),
    Permission("Event", "create", "record each move on its Deployment", feature=FEATURE_UPKEEP_MOVE),
)


def build_rbac_objects(parameters: InstallParameters) -> list[Manifest]:
    """Return the ServiceAccount, its roles and their bindings, and the policy that limits its pod writes."""
    permissions = [
        permission
        for permission in SERVER_PERMISSIONS
        if not permission.feature or permission.feature in parameters.features
    ]
    subjects = [{"kind": "ServiceAccount", "name": APP_NAME, "namespace": parameters.namespace}]
    service_account = parameters.build_namespaced_object("ServiceAccount")
    service_account["metadata"] |= omit_empty_fields(annotations=parameters.service_account_annotations)
    objects = [service_account]
    if FEATURE_UPKEEP_ORDER in parameters.features:  # The policy is applied before the role that it limits.
        objects += build_pod_policy_objects(parameters.namespace, parameters.exempt_namespaces)
    for name in dict.fromkeys(get_role_name(permission.feature) for permission in permissions):
        for kind, build_object, is_namespaced in (
            ("ClusterRole", build_cluster_object, False),
            ("Role", parameters.build_namespaced_object, True),
        ):
            rules = [
                permission.policy_rule
                for permission in permissions
                if (get_role_name(permission.feature), permission.namespaced) == (name, is_namespaced)
            ]
            role_ref = {"apiGroup": API_RESOURCES[kind].group, "kind": kind, "name": name}
            if rules:
                objects += [
                    build_object(kind, name, rules=rules),
                    build_object(f"{kind}Binding", name, roleRef=role_ref, subjects=subjects),
                ]
    return objects


# Lets tenants run `check --cluster`, `limits` and `topology`. The cluster operator binds this role cluster-wide, so it
# contains only what is outside of a tenant's namespace. The built-in `view` and `edit` roles grant the rest.
TENANT_PERMISSIONS = (
    Permission("PriorityClass", "list", "resolve a class, and find the globalDefault"),
    Permission("Node", "list", "find the domains, and the nodes that a pod fits"),
    Permission("DeviceClass", "list", "recognize extended resources that DRA provides"),
    Permission("PersistentVolume", "get", "find the domains that a pod with a claim can use"),
    Permission("ConfigMap", "get", "read the config", CONFIG_MAP_NAME),
    Permission(
        "MutatingWebhookConfiguration",
        "get",
        "detect an installation in another namespace",
        MUTATING_CONFIGURATION_NAME,
    ),
)


def build_tenant_role() -> Manifest:
    return build_cluster_object(
        "ClusterRole", TENANT_ROLE_NAME, rules=[permission.policy_rule for permission in TENANT_PERMISSIONS]
    )
