"""Podwright installed from its generated manifests, with local replicas that use its service account."""

import os
import socket
import ssl
import subprocess
from contextlib import contextmanager

from cryptography import x509

from tests.support.background import create_pods_in_background
from tests.support.paths import REPOSITORY_ROOT
from tests.support.service import ServiceProxy
from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, generate_name, get_applied_annotation
from webhook.controllers.certificates.secret import CertificateSecret
from webhook.install.names import APP_NAME, SELF_MANAGED_SECRET_NAME, WEBHOOK_CONFIGURATION_NAMES
from webhook.sandbox import builders
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.server import build_config_map

# This config mutates every pod, so an unmutated pod shows that the webhook was bypassed.
MUTATE_ALL_CONFIG = {"limits": {"defaults": {"requests": {"cpu": "10m"}}}}


def run_command(*command, stdin=None, check=True, **environment):
    """Run `command` with the additional variables in `environment`. If `check`, assert that it exits with 0."""
    result = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, timeout=900, env=os.environ | environment
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def fetch_serving_certificate(server):
    """Return the certificate that `server` presents on a new connection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with context.wrap_socket(socket.create_connection(("127.0.0.1", server.port))) as connection:
        return x509.load_der_x509_certificate(connection.getpeercert(binary_form=True))


def count_log_lines(server, substring):
    return sum(substring in line["msg"] for line in server.read_log())


class InstalledCluster(WebhookCluster):
    """A cluster whose API server calls the replicas through Podwright's Service, as in a real installation."""

    _self_managed_tls = True

    def __init__(self, control_plane, proxy):
        super().__init__(control_plane, use_rbac=True)
        self.proxy = proxy

    @classmethod
    @contextmanager
    def start(cls, version, *flags, **control_plane_options):
        """Start a control plane with the additional API server `flags`, and yield it with nothing installed."""
        with (
            ServiceProxy() as proxy,
            ControlPlane(
                version=version, api_server_flags=[proxy.api_server_flag, *flags], **control_plane_options
            ) as control_plane,
        ):
            cluster = cls(control_plane, proxy)
            with cluster._cleanup:
                yield cluster

    def run_kubectl(self, *arguments, **options):
        flags = (f"--kubeconfig={self.control_plane.kubeconfig}", f"--cache-dir={self.control_plane.directory}/kubectl")
        return run_command(self.control_plane.bin_directory / "kubectl", *flags, *arguments, **options)

    def apply_default_manifests(self):
        """Apply `manifests/` with kustomize, and replace the config with `MUTATE_ALL_CONFIG`."""
        self.run_kubectl("apply", "-k", REPOSITORY_ROOT / "manifests")
        self.api.apply(build_config_map(MUTATE_ALL_CONFIG))

    def add_endpoints(self, *replicas):
        """Wait until `replicas` are ready, and add them to the Service's endpoints."""
        service_spec = self.api.get("Service", APP_NAME, APP_NAME)["spec"]
        https_port = next(port["port"] for port in service_spec["ports"] if port["name"] == "https")
        self.proxy.address = f"{service_spec['clusterIP']}:{https_port}"
        for replica in replicas:
            replica.child.wait_until(replica.is_ready)
            self.replicas.append(replica)
            self.proxy.endpoints.append(replica.port)

    def remove_endpoint(self, replica):
        self.replicas.remove(replica)
        self.proxy.endpoints.remove(replica.port)

    def is_mutating_pods(self):
        response = self.try_dry_run_pod("default")
        return response.ok and get_applied_annotation(response.body)

    def fetch_certificate_secret(self):
        secret = self.api.get("Secret", SELF_MANAGED_SECRET_NAME, APP_NAME) or {}
        return CertificateSecret.from_secret_data(secret.get("data", {}))

    def patch_certificate_secret(self, secret):
        self.api.patch("Secret", SELF_MANAGED_SECRET_NAME, APP_NAME, {"data": secret.to_secret_data()}).require_body()

    def fetch_ca_bundles(self):
        """Return the distinct base64-encoded `caBundle` values of all webhooks."""
        return {
            webhook["clientConfig"].get("caBundle")
            for kind, name in WEBHOOK_CONFIGURATION_NAMES.items()
            for webhook in self.api.get(kind, name)["webhooks"]
        }

    @contextmanager
    def create_pods_continuously(
        self, *, new_connections=True, pod_factory=lambda: builders.build_pod(generate_name("background"), "default")
    ):
        """Create pods while the block runs, and then assert that all were admitted and mutated.

        With `new_connections`, every pod forces a new TLS handshake. Yields a function that waits for more pods.
        """
        wait_until(self.is_mutating_pods)
        responses = []

        def create_pod():
            if new_connections:
                self.proxy.close_connections()
            responses.append(self.api.try_create(pod_factory()))

        with create_pods_in_background(create_pod, responses, batch_size=5, timeout=30) as wait_for_more_pods:
            yield wait_for_more_pods
        pods = [response.body for response in responses]
        assert [pod["metadata"]["name"] for pod in pods if not get_applied_annotation(pod)] == []
        self.api.delete("Pod", namespace="default")
