"""Names and ports that the manifests and the server must agree on."""

# The name of the Deployment, Service, ServiceAccount, roles, PriorityClass and Lease.
APP_NAME = "podwright"
APP_LABELS = {"app.kubernetes.io/name": APP_NAME}

# Mutating webhook configurations run in name order, and Podwright must see the other webhooks' mutations.
MUTATING_CONFIGURATION_NAME = "zz-podwright"
VALIDATING_CONFIGURATION_NAME = "podwright"
WEBHOOK_CONFIGURATION_NAMES = {
    "MutatingWebhookConfiguration": MUTATING_CONFIGURATION_NAME,
    "ValidatingWebhookConfiguration": VALIDATING_CONFIGURATION_NAME,
}

# The server writes this Secret and reads it through the API.
SELF_MANAGED_SECRET_NAME = "podwright-tls"
# cert-manager or the cluster operator writes this Secret, and the pods mount it.
MOUNTED_SECRET_NAME = "podwright-serving"
CLIENT_CA_CONFIG_MAP_NAME = "podwright-client-ca"
# The PriorityClass and the name prefix of the placeholder pods that enforce `hosts.limits`.
PLACEHOLDER_NAME = "podwright-placeholder"
# The ClusterRole for `upkeep`, and the ValidatingAdmissionPolicy that limits its pod writes.
UPKEEP_NAME = "podwright-upkeep"
# The role that an operator binds to tenants.
TENANT_ROLE_NAME = "podwright-tenant"

SERVICE_PORT = 443
WEBHOOK_PORT = 8443
METRICS_PORT = 8080


def format_service_host(namespace: str) -> str:
    """Return the DNS name that the API server expects in the serving certificate."""
    return f"{APP_NAME}.{namespace}.svc"
