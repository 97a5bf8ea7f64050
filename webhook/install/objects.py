"""The complete set of install manifests. It has no Secret and no random value, so the output is reproducible."""

from webhook.api.meta import Manifest
from webhook.install import cert_manager, deployment, monitoring
from webhook.install.names import CLIENT_CA_CONFIG_MAP_NAME
from webhook.install.parameters import (
    FEATURE_MONITORING,
    FEATURE_MUTUAL_TLS,
    FEATURE_NETWORK_POLICY,
    TLS_CERT_MANAGER,
    TLS_FILES,
    InstallParameters,
    build_cluster_object,
)
from webhook.install.rbac import build_rbac_objects, build_tenant_role
from webhook.install.webhook_configurations import build_webhook_configurations, make_service_client_config_factory
from webhook.policy.config import CONFIG_KEY, CONFIG_MAP_NAME


def build_install_manifests(parameters: InstallParameters) -> list[Manifest]:
    """Return all manifests in apply order."""
    # A built-in namespace must not be restricted, or deleted on uninstall.
    if parameters.namespace == "default" or parameters.namespace.startswith("kube-"):
        return build_release_manifests(parameters)
    namespace = build_cluster_object("Namespace", parameters.namespace)
    namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "restricted"
    return [namespace, *build_release_manifests(parameters)]


def build_release_manifests(parameters: InstallParameters) -> list[Manifest]:
    """Return all manifests except the Namespace, which Helm creates itself."""
    features = parameters.features
    objects = [
        *([] if parameters.priority_class_name else [deployment.build_server_priority_class()]),
        *build_rbac_objects(parameters),
        build_tenant_role(),
        parameters.build_namespaced_object("ConfigMap", CONFIG_MAP_NAME, data={CONFIG_KEY: parameters.config_text}),
    ]
    if FEATURE_MUTUAL_TLS in features:
        objects.append(
            parameters.build_namespaced_object(
                "ConfigMap", CLIENT_CA_CONFIG_MAP_NAME, data={"ca.crt": parameters.client_ca}
            )
        )
    if TLS_CERT_MANAGER in features:
        objects += cert_manager.build_cert_manager_objects(parameters)
    if FEATURE_NETWORK_POLICY in features:
        objects.append(deployment.build_network_policy(parameters))
    objects += [
        deployment.build_service(parameters),
        deployment.build_deployment(parameters),
        deployment.build_disruption_budget(parameters),
    ]
    if FEATURE_MONITORING in features:
        objects += monitoring.build_prometheus_operator_objects(parameters)
    return objects + _build_service_webhook_configurations(parameters)


def _build_service_webhook_configurations(parameters: InstallParameters) -> list[Manifest]:
    features, namespace = parameters.features, parameters.namespace
    ca_bundle = parameters.ca_bundle if TLS_FILES in features else ""
    client_config_factory = make_service_client_config_factory(namespace, ca_bundle)
    configurations = build_webhook_configurations(client_config_factory, namespace, features)
    if TLS_CERT_MANAGER in features:
        for configuration in configurations:
            configuration["metadata"]["annotations"] |= cert_manager.build_ca_injection_annotation(namespace)
    return configurations
