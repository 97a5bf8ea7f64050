"""`podwright serve` as a child process."""

import http.client
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from webhook import pki
from webhook.api.meta import Manifest
from webhook.documents.serializer import dump_yaml
from webhook.install.parameters import FEATURE_STAND_IN, FeatureSet
from webhook.install.webhook_configurations import build_webhook_configurations, make_url_client_config_factory
from webhook.policy.config import CONFIG_KEY, CONFIG_MAP_NAME, DEFAULT_NAMESPACE
from webhook.sandbox import builders
from webhook.sandbox.client import SandboxClient
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.processes import ChildProcess, allocate_port, wait_for

PODWRIGHT_COMMAND = (sys.executable, "-m", "webhook")


class WebhookProcess:
    """A context manager that starts the server, waits until it is ready, and kills it on exit."""

    def __init__(
        self,
        directory: Path,
        *arguments: str | Path,
        command: Sequence[str | Path] = PODWRIGHT_COMMAND,
        self_managed: bool = False,
    ) -> None:
        """Configure the process. Unless `self_managed` is set, generate a certificate in `tls_dir` if there is none."""
        self.port, self.metrics_port = allocate_port(), allocate_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.tls_dir = directory / "podwright-tls"
        if not self_managed:
            arguments = (f"--tls-dir={self.tls_dir}", *arguments)
            if not self.tls_dir.exists():
                pki.write_certificate_files(self.tls_dir, pki.LOOPBACK_NAMES)
        port_flags = (f"--port={self.port}", f"--metrics-port={self.metrics_port}")
        self._command = (*command, "serve", "--host=127.0.0.1", *port_flags, *arguments)
        self._log_path = directory / f"podwright-{self.port}.log"

    def __enter__(self) -> Self:
        self.start()
        try:
            self.child.wait_until(self.is_ready)
        except BaseException:
            self.child.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()

    def start(self) -> None:
        self.child = ChildProcess(self._command, self._log_path)

    def probe(self, path: str) -> tuple[int, str]:
        """GET `path` on the metrics port. Return the status and the body, or (0, "") if the connection fails."""
        connection = http.client.HTTPConnection("127.0.0.1", self.metrics_port, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except OSError:
            return 0, ""
        finally:
            connection.close()

    def send_reviews(self, endpoint: str, *reviews: Manifest) -> list[Manifest]:
        """Send `reviews` to `endpoint` as the API server would, and return the response to each."""
        with closing(SandboxClient(self.port, self.tls_dir / "ca.crt", token="")) as api:
            return [api.request("POST", f"/{endpoint}", review).require_body()["response"] for review in reviews]

    def is_ready(self) -> bool:
        return self.probe("/readyz")[0] == 200

    def fetch_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the samples of metric `name` that have `labels`."""
        families = text_string_to_metric_families(self.probe("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def read_log(self, substring: str = "") -> list[dict[str, Any]]:
        """Return the parsed log lines that contain `substring`, ignoring a partially written last line."""
        complete_text = self._log_path.read_text().rpartition("\n")[0]
        return [json.loads(line) for line in complete_text.splitlines() if substring in line]

    def register_webhooks(
        self, control_plane: ControlPlane, *, replace_plugins: bool = False, features: FeatureSet = frozenset()
    ) -> None:
        """Apply the webhook configurations, and wait until the API server calls both endpoints."""
        client_config_factory = make_url_client_config_factory(self.url, (self.tls_dir / "ca.crt").read_bytes())
        if replace_plugins:
            features = features | {FEATURE_STAND_IN}
        for manifest in build_webhook_configurations(client_config_factory, DEFAULT_NAMESPACE, features):
            control_plane.api.apply(manifest)
        self.wait_until_called(control_plane)

    def wait_until_called(self, control_plane: ControlPlane) -> None:
        for endpoint, probe in (
            ("mutate", builders.build_pod("probe", "default")),
            ("validate", builders.build_limit_range("probe", "default")),
        ):
            self._wait_for_call(control_plane, endpoint, probe)

    def _wait_for_call(self, control_plane: ControlPlane, endpoint: str, probe: Manifest) -> None:
        initial_count = self.fetch_metric("podwright_reviews_total", endpoint=endpoint)

        def is_called() -> bool:
            control_plane.api.try_create(probe, dry_run=True)
            return self.fetch_metric("podwright_reviews_total", endpoint=endpoint) > initial_count

        wait_for(f"the API server to call /{endpoint}", is_called)


def build_config_map(settings: Manifest) -> Manifest:
    text = dump_yaml([{"apiVersion": "podwright.dev/v1", "kind": "Config", **settings}])
    return builders.build_manifest("ConfigMap", CONFIG_MAP_NAME, DEFAULT_NAMESPACE, data={CONFIG_KEY: text})
