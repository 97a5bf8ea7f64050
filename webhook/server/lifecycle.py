"""Startup and graceful shutdown of `podwright serve`."""

import asyncio
import contextlib
import gc
import logging
import math
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from webhook.cluster.auth.credentials import InClusterSource, KubeconfigSource
from webhook.cluster.client import ApiClient
from webhook.documents.config import load_config
from webhook.documents.state import load_state
from webhook.errors import PodwrightError
from webhook.install.names import SELF_MANAGED_SECRET_NAME
from webhook.server import log as json_log
from webhook.server.app import create_probe_app, create_review_app
from webhook.server.cluster_runtime import ClusterRuntime
from webhook.server.config_watcher import ConfigWatcher
from webhook.server.handler import AdmissionHandler
from webhook.server.listener import Listener
from webhook.server.metrics import ServerMetrics
from webhook.server.snapshot_provider import ClusterSnapshotProvider, SnapshotProvider, StaticSnapshotProvider
from webhook.server.tls import DirectoryKeyPairSource, KeyPairSource, SecretKeyPairSource, ServingCertificate

log = logging.getLogger(__name__)

_RESTART_DELAY_SECONDS = 1


@dataclass(frozen=True)
class ServerOptions:
    kubeconfig: str | None
    state: tuple[str, ...]
    config: str | None
    tls_dir: Path | None
    client_ca: Path | None
    host: str
    port: int
    metrics_port: int
    namespace: str
    drain_seconds: int
    minor_version: int | None = None


class AdmissionServer:
    def __init__(self, options: ServerOptions, client: ApiClient | None) -> None:
        """Create the server's components. `client` is None with `--state`, where there is no cluster."""
        self._options, self._client = options, client
        self._config_watcher, self._metrics = ConfigWatcher(options.namespace), ServerMetrics()
        if options.config or not client:
            self._config_watcher.apply_config(load_config(options.config))
        self._runtime = (
            ClusterRuntime(client, self._config_watcher, self._metrics, self_managed=not options.tls_dir)
            if client
            else None
        )
        self._handler = AdmissionHandler(self._config_watcher, self._create_snapshot_provider(), self._metrics)
        self._certificate = ServingCertificate(self._create_key_pair_source(), options.client_ca)
        self._stopping = asyncio.Event()
        self._register_gauges()

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT, then drain and stop."""
        options = self._options
        review_listener = Listener(
            create_review_app(self._handler), options.host, options.port, self._certificate.listening_context
        )
        probe_app = create_probe_app(self._metrics, self._get_unready_reason)
        probe_listener = Listener(probe_app, options.host, options.metrics_port)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                stop_signal, self._handle_stop_signal, stop_signal, review_listener
            )
        log.info("listening on port %d, with metrics on port %d", options.port, options.metrics_port)
        async with asyncio.TaskGroup() as tasks:
            background_tasks = [tasks.create_task(_run_with_restart(job)) for job in self._iter_background_jobs()]
            probe_task = tasks.create_task(probe_listener.listen())
            await asyncio.gather(review_listener.listen(), self._run_election_until_stopped())
            probe_listener.stop()
            await probe_task
            for task in background_tasks:
                task.cancel()
        log.info("stopped")

    def _handle_stop_signal(self, stop_signal: signal.Signals, review_listener: Listener) -> None:
        """Start the shutdown. Only SIGTERM drains first, to give the endpoint removal time to propagate."""
        log.info("stopping on %s", stop_signal.name)
        self._stopping.set()
        review_listener.stop(self._options.drain_seconds if stop_signal is signal.SIGTERM else 0)

    def _create_snapshot_provider(self) -> SnapshotProvider:
        if self._runtime:
            return ClusterSnapshotProvider(self._runtime.manager)
        # Without a cluster, host port usage is unknown.
        snapshot = replace(load_state(self._options.state), host_port_usage=None)
        snapshot.minor_version = self._options.minor_version or snapshot.minor_version
        return StaticSnapshotProvider(snapshot)

    def _create_key_pair_source(self) -> KeyPairSource:
        if self._runtime and self._runtime.ca_bundle_watcher:
            return SecretKeyPairSource(self._runtime.ca_bundle_watcher)
        if self._options.tls_dir:
            return DirectoryKeyPairSource(self._options.tls_dir)
        raise PodwrightError("--state requires --tls-dir, because there is no cluster to store certificates in")

    def _iter_background_jobs(self) -> Iterator[Callable[[], Awaitable[None]]]:
        if self._runtime:
            yield self._runtime.run
        if self._options.config:
            yield partial(self._config_watcher.poll_file, self._options.config)
        elif self._client and self._runtime:
            yield partial(self._config_watcher.watch_config_map, self._client, self._runtime.informers)
        yield self._certificate.poll_source
        yield self._wait_for_initial_sync

    async def _run_election_until_stopped(self) -> None:
        """Run leader election, and release the Lease when the drain starts so that another replica can take over."""
        if self._runtime is None:
            return
        identity = f"{socket.gethostname()}/{self._options.host}:{self._options.port}"
        async with asyncio.TaskGroup() as tasks:
            election_task = tasks.create_task(_run_with_restart(partial(self._runtime.run_leader_election, identity)))
            await self._stopping.wait()
            await self._runtime.manager.stop_leader_controllers()
            election_task.cancel()

    async def _wait_for_initial_sync(self) -> None:
        await self._config_watcher.ready.wait()
        if self._runtime:
            await self._runtime.wait_for_sync()
        # The objects allocated so far are long-lived, so exclude them from later garbage collections.
        gc.collect()
        gc.freeze()
        self._handler.is_synced = True
        log.info("synced")

    def _get_unready_reason(self) -> str | None:
        if self._stopping.is_set():
            return "shutting down"
        if not self._handler.is_synced:
            return self._config_watcher.last_error or "waiting for the first sync"
        if not self._certificate.expires_at:
            return self._certificate.last_error or f"waiting until caBundle trusts Secret {SELF_MANAGED_SECRET_NAME}"
        return None

    def _register_gauges(self) -> None:
        create_gauge, config_watcher, certificate = self._metrics.create_gauge, self._config_watcher, self._certificate
        ready = create_gauge("ready", "1 while /readyz returns 200.")
        ready.set_function(lambda: not self._get_unready_reason())
        config_valid = create_gauge("config_valid", "0 while the config is invalid or deleted.")
        config_valid.set_function(lambda: not config_watcher.last_error)
        certificate_valid = create_gauge("certificate_valid", "0 while the newest certificate is unusable.")
        certificate_valid.set_function(lambda: not certificate.last_error)
        expiry = create_gauge("certificate_expiry_timestamp_seconds", "Expiry time of the serving certificate.")
        expiry.set_function(lambda: certificate.expires_at.timestamp() if certificate.expires_at else math.nan)


async def run_server(options: ServerOptions) -> None:
    json_log.configure_logging()
    async with contextlib.AsyncExitStack() as stack:
        client = None
        if not options.state:
            source = KubeconfigSource(options.kubeconfig) if options.kubeconfig else InClusterSource()
            client = await stack.enter_async_context(ApiClient(source))
        await AdmissionServer(options, client).run()


async def _run_with_restart(job: Callable[[], Awaitable[None]]) -> None:
    """Run `job` until it returns, restarting it after an exception so that its failure cannot stop admission."""
    while True:
        try:
            await job()
        except Exception:
            log.exception("a background task failed; restarting it")
            await asyncio.sleep(_RESTART_DELAY_SECONDS)
        else:
            return
