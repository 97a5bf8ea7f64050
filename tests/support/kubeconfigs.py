"""Test users, kubeconfigs for them, and a comparison of the identities that Podwright and kubectl authenticate as."""

import asyncio
import base64
import json
import subprocess
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from webhook import pki
from webhook.cluster.auth.credentials import KubeconfigSource
from webhook.cluster.client import ApiClient
from webhook.documents.serializer import dump_yaml

EXEC_API_VERSION = "client.authentication.k8s.io/v1"
SELF_SUBJECT_REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
SELF_SUBJECT_REVIEWS_PATH = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
CLIENT_CA = pki.generate_ca()


def issue_client_certificate(name):
    """Return the PEM certificate and key of user `name`, signed by `CLIENT_CA`."""
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    key, ca = pki.generate_ca().key, CLIENT_CA.certificate
    validity = ca.not_valid_before_utc.replace(tzinfo=None), ca.not_valid_after_utc.replace(tzinfo=None)
    builder = x509.CertificateBuilder(ca.subject, subject, key.public_key(), 2, *validity)
    key_pair = pki.KeyPair(builder.sign(CLIENT_CA.key, hashes.SHA256()), key)
    return key_pair.certificate_pem.decode(), key_pair.key_pem.decode()


def generate_intermediate_ca():
    """Return a CA whose certificate is signed by a root CA that is then discarded."""
    root, template = pki.generate_ca(), pki.generate_ca()
    subject, certificate = x509.Name.from_rfc4514_string("CN=intermediate"), template.certificate
    validity = (
        certificate.not_valid_before_utc.replace(tzinfo=None),
        certificate.not_valid_after_utc.replace(tzinfo=None),
    )
    builder = x509.CertificateBuilder(
        root.certificate.subject, subject, template.key.public_key(), 2, *validity, list(certificate.extensions)
    )
    return pki.KeyPair(builder.sign(root.key, hashes.SHA256()), template.key)


def encode_base64(text):
    return base64.b64encode(text.encode()).decode()


def build_id_token(expires_at):
    """Return a JWT with an `exp` claim and a dummy signature."""
    return "e30." + encode_base64(json.dumps({"exp": expires_at})).rstrip("=") + ".c2ln"


INTERMEDIATE_CA, INTERMEDIATE_SERVER_NAME = generate_intermediate_ca(), "api.example.com"
CERTIFICATE, KEY = issue_client_certificate("carol")
ID_TOKEN = build_id_token(4_000_000_000)
TOKENS = {"alice-secret": "alice", "bob-secret": "bob", ID_TOKEN: "olivia"}


def write_file(path, content):
    """Write an executable file. A `content` that is not a string is written as YAML."""
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else dump_yaml([content]))
    path.chmod(0o700)


def build_kubeconfig(control_plane, user, cluster_fields=None, name="one"):
    server = {
        "server": f"https://127.0.0.1:{control_plane.port}",
        "certificate-authority": f"{control_plane.directory}/ca.crt",
    }
    return {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": server | (cluster_fields or {})}],
        "users": [{"name": name, "user": user}],
    }


def build_credential_script(status=None, **fields):
    """Return a shell command that prints an ExecCredential with `status`."""
    credential = {"apiVersion": EXEC_API_VERSION, "kind": "ExecCredential", "status": status} | fields
    return f"printf %s '{json.dumps(credential)}'"


def build_exec_user(script, **fields):
    config = {
        "apiVersion": EXEC_API_VERSION,
        "interactiveMode": "Never",
        "command": "sh",
        "args": ["-c", script],
        "env": None,
    }
    return {"exec": config | fields}


def build_oidc_user(token):
    config = {"idp-issuer-url": "https://127.0.0.1:1", "client-id": "podwright", "id-token": token}
    return {"auth-provider": {"name": "oidc", "config": config}}


def run_kubectl_whoami(*flags):
    command = ["kubectl", "create", "--raw", SELF_SUBJECT_REVIEWS_PATH, "-f", "review.json", *flags]
    write_file("review.json", json.dumps(SELF_SUBJECT_REVIEW))
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)


async def fetch_user_info(client):
    response = await client.request("POST", SELF_SUBJECT_REVIEWS_PATH, body=SELF_SUBJECT_REVIEW)
    return json.loads(response)["status"]["userInfo"]


def authenticate_with_kubeconfig(**kubeconfig_options):
    async def authenticate():
        async with ApiClient(KubeconfigSource(**kubeconfig_options)) as client:
            return await fetch_user_info(client)

    return asyncio.run(authenticate())


def assert_same_user_as_kubectl(**kubeconfig_options):
    """Assert that Podwright and kubectl authenticate as the same user, and return that user's `userInfo`."""
    flags = {"path": "--kubeconfig", "context": "--context"}
    kubectl_result = run_kubectl_whoami(*(f"{flags[key]}={value}" for key, value in kubeconfig_options.items()))
    assert kubectl_result.returncode == 0, kubectl_result.stderr
    user_info = authenticate_with_kubeconfig(**kubeconfig_options)
    assert user_info == json.loads(kubectl_result.stdout)["status"]["userInfo"]
    return user_info


ALICE, BOB = {"token": "alice-secret"}, {"token": "bob-secret"}
PRINT_BOB_CREDENTIAL = build_credential_script(BOB)
