"""The cert-manager objects that issue the serving certificate from a dedicated CA."""

from webhook.api.meta import Labels, Manifest
from webhook.install.names import MOUNTED_SECRET_NAME, format_service_host
from webhook.install.parameters import InstallParameters

_ROOT_ISSUER_NAME = "podwright-self-signed"
_CA_NAME = "podwright-ca"
_PRIVATE_KEY_SPEC = {"algorithm": "ECDSA", "size": 256}


def build_cert_manager_objects(parameters: InstallParameters) -> list[Manifest]:
    ca_spec = {
        "isCA": True,
        "commonName": "Podwright CA",
        "secretName": _CA_NAME,
        "duration": "87600h0m0s",
        # cainjector replaces caBundle without overlap. Reusing the key keeps the old serving certificate valid.
        "privateKey": {**_PRIVATE_KEY_SPEC, "rotationPolicy": "Never"},
        "issuerRef": {"kind": "Issuer", "name": _ROOT_ISSUER_NAME},
    }
    serving_spec = {
        "dnsNames": [format_service_host(parameters.namespace)],
        "secretName": MOUNTED_SECRET_NAME,
        "usages": ["digital signature", "server auth"],
        "privateKey": {**_PRIVATE_KEY_SPEC, "rotationPolicy": "Always"},
        "issuerRef": {"kind": "Issuer", "name": _CA_NAME},
    }
    return [
        parameters.build_namespaced_object("Issuer", _ROOT_ISSUER_NAME, spec={"selfSigned": {}}),
        parameters.build_namespaced_object("Certificate", _CA_NAME, spec=ca_spec),
        parameters.build_namespaced_object("Issuer", _CA_NAME, spec={"ca": {"secretName": _CA_NAME}}),
        parameters.build_namespaced_object("Certificate", MOUNTED_SECRET_NAME, spec=serving_spec),
    ]


def build_ca_injection_annotation(namespace: str) -> Labels:
    """Return the annotation that makes cert-manager's cainjector write `caBundle`."""
    return {"cert-manager.io/inject-ca-from": f"{namespace}/{_CA_NAME}"}
