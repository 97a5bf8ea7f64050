"""etcd, kube-apiserver, kube-scheduler and kube-controller-manager on free loopback ports."""

import contextlib
import http.client
import secrets
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from webhook import pki
from webhook.api.meta import Labels
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import binaries, builders, fake_kubelet
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.processes import ChildProcess, Watchdog, allocate_port

# Loopback addresses, so that a local server can listen on a Service's cluster IP.
SERVICE_CIDR = "127.96.0.0/16"


class ControlPlane:
    """A context manager that runs a control plane. Its files, including a kubeconfig, are in a temporary directory."""

    def __init__(
        self,
        *,
        version: str | None = None,
        controllers: bool = True,
        builtin_plugins: bool = True,
        api_server_flags: Sequence[str] = (),
        scheduler_flags: Sequence[str] = (),
        controller_manager_flags: Sequence[str] = (),
        common_flags: Sequence[str] = (),
        real_nodes: bool = False,
    ) -> None:
        """Configure the control plane without starting it.

        `controllers` adds the scheduler, the controller manager and, unless `real_nodes` is set, a fake kubelet.
        If `builtin_plugins` is False, the Priority and LimitRanger admission plugins are disabled.
        `common_flags`, such as `--feature-gates` and `--emulated-version`, are passed to all three components.
        """
        self.bin_directory = binaries.ensure_control_plane(version)
        self.controllers, self.builtin_plugins = controllers, builtin_plugins
        self.port = allocate_port()
        self.token = secrets.token_hex(16)
        self._real_nodes = real_nodes
        self._extra_flags = {
            "kube-apiserver": (*common_flags, *api_server_flags),
            "kube-scheduler": (*common_flags, *scheduler_flags),
            "kube-controller-manager": (*common_flags, *controller_manager_flags),
        }
        self.etcd_url, self._etcd_peer_url = (f"http://127.0.0.1:{allocate_port()}" for _ in range(2))
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="podwright-")))
            self._cleanup.callback(Watchdog("sh", "-c", 'sleep 1; rm -rf "$0"', str(self.directory)).cancel)
            self._write_credentials()
            self.api = SandboxClient(self.port, self.directory / "ca.crt", self.token)
            self._cleanup.callback(self.api.close)
            self.start_etcd()
            self.start_api_server()
            if self.controllers:
                self._start_controllers()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_process(self, name: str, *command: str | Path) -> ChildProcess:
        """Start a process that is killed when the control plane stops. Its output goes to `name`.log."""
        child = ChildProcess(command, self.directory / f"{name}.log")
        self._cleanup.callback(child.kill)
        return child

    def write_kubeconfig(self, name: str, token: str, port: int | None = None, **user_fields: object) -> Path:
        """Write `name`.kubeconfig and return its path. `user_fields` are added to its user entry."""
        cluster = {
            "server": f"https://127.0.0.1:{port or self.port}",
            "certificate-authority": f"{self.directory}/ca.crt",
        }
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token, **user_fields}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": name}}],
            "current-context": "sandbox",
        }
        path = self.directory / f"{name}.kubeconfig"
        path.write_text(dump_yaml([kubeconfig]))
        return path

    def create_namespace(self, name: str, labels: Labels | None = None) -> str:
        """Create a namespace and its default ServiceAccount, so that it accepts pods immediately. Return `name`."""
        self.api.apply(builders.build_manifest("Namespace", name, labels=labels))
        self.api.try_create(builders.build_manifest("ServiceAccount", "default", name))
        return name

    def start_api_server(self) -> None:
        # Fake nodes have no kubelet to clear the not-ready taint that TaintNodesByCondition would add.
        disabled_plugins = ["TaintNodesByCondition", *(() if self.builtin_plugins else ("Priority", "LimitRanger"))]
        self.api.close()
        self.api_server = self._start_binary(
            "kube-apiserver",
            f"--etcd-servers={self.etcd_url}",
            "--bind-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--service-cluster-ip-range={SERVICE_CIDR}",
            f"--tls-cert-file={self.directory}/tls.crt",
            f"--tls-private-key-file={self.directory}/tls.key",
            f"--token-auth-file={self.directory}/tokens.csv",
            "--authorization-mode=Node,RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.directory}/service-accounts.key",
            f"--service-account-signing-key-file={self.directory}/service-accounts.key",
            "--enable-admission-plugins=NodeRestriction",
            f"--disable-admission-plugins={','.join(disabled_plugins)}",
            "--allow-privileged",
        )
        self.api_server.wait_until(self._is_ready)
        for namespace in ("default", "kube-system"):
            self.create_namespace(namespace)

    def _is_ready(self) -> bool:
        try:
            return self.api.request("GET", "/readyz").ok
        except (OSError, http.client.HTTPException):
            return False

    def _write_credentials(self) -> None:
        pki.write_certificate_files(self.directory, pki.LOOPBACK_NAMES)
        (self.directory / "service-accounts.key").write_bytes(pki.generate_ca().key_pem)
        (self.directory / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        self.kubeconfig = self.write_kubeconfig("admin", self.token)

    def start_etcd(self) -> None:
        self.etcd = self._start_binary(
            "etcd",
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={self._etcd_peer_url}",
            f"--initial-advertise-peer-urls={self._etcd_peer_url}",
            f"--initial-cluster=default={self._etcd_peer_url}",
            "--unsafe-no-fsync",
        )

    def _start_controllers(self) -> None:
        client_flags = (
            f"--kubeconfig={self.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
        )
        self._start_binary("kube-scheduler", *client_flags)
        controller_manager = self._start_binary(
            "kube-controller-manager",
            *client_flags,
            # node-lifecycle-controller would evict all pods from the fake nodes, which send no heartbeats.
            "--controllers=*,-node-lifecycle-controller",
            "--use-service-account-credentials",
            # With the default period, a claim that is observed before its volume would wait 15 s.
            "--pvclaimbinder-sync-period=2s",
            # With the default period, a HorizontalPodAutoscaler would be evaluated every 15 s.
            "--horizontal-pod-autoscaler-sync-period=1s",
            f"--root-ca-file={self.directory}/ca.crt",
            f"--flex-volume-plugin-dir={self.directory}/volume-plugins",
        )
        controller_manager.wait_until(lambda: self.api.get("ConfigMap", "kube-root-ca.crt", "default"))
        if self._real_nodes:
            return
        stop_event = threading.Event()
        self._cleanup.callback(stop_event.set)
        threading.Thread(target=fake_kubelet.run_pods, args=(self.api, stop_event), daemon=True).start()

    def _start_binary(self, name: str, *flags: str) -> ChildProcess:
        return self.start_process(name, self.bin_directory / name, *flags, *self._extra_flags.get(name, ()))
