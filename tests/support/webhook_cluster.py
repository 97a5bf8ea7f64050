"""A control plane with Podwright replicas running and registered as its admission webhook."""

import itertools
from contextlib import ExitStack, contextmanager

from tests.support import admission_policy
from tests.support.tcp_proxy import TcpProxy
from tests.support.wait import wait_until
from webhook.admission.cel.policy import build_policy_expressions
from webhook.api.annotations import APPLIED_ANNOTATION
from webhook.api.kinds import build_api_path
from webhook.api.priority import PriorityClasses
from webhook.install.names import APP_NAME, WEBHOOK_CONFIGURATION_NAMES
from webhook.install.parameters import (
    FEATURE_STAND_IN,
    FEATURE_UPKEEP_REPORT,
    InstallParameters,
    compute_enabled_features,
)
from webhook.install.rbac import build_rbac_objects
from webhook.install.webhook_configurations import build_webhook_configurations, make_url_client_config_factory
from webhook.policy.config import Config
from webhook.policy.resolver import PolicyResolver
from webhook.sandbox import builders
from webhook.sandbox.control_plane import ControlPlane
from webhook.sandbox.server import PODWRIGHT_COMMAND, WebhookProcess, build_config_map

_name_counter = itertools.count(1)


def generate_name(prefix):
    return f"{prefix}-{next(_name_counter)}"


def get_applied_annotation(pod):
    """Return the pod's `podwright.dev/applied` annotation, or "" if the webhook did not mutate it."""
    return pod["metadata"].get("annotations", {}).get(APPLIED_ANNOTATION, "")


def grant_permissions(control_plane, *features):
    """Apply the generated RBAC objects for the default config and `features`."""
    for manifest in build_rbac_objects(InstallParameters(frozenset({FEATURE_UPKEEP_REPORT, *features}))):
        control_plane.api.apply(manifest)


def grant_config_permissions(control_plane, settings):
    """Apply the generated RBAC objects for the features that the config `settings` enables."""
    grant_permissions(control_plane, *compute_enabled_features(Config.model_validate(settings)))


def list_logged_problems(replica):
    """Return the messages that `replica` has logged as warnings or errors."""
    return [line["msg"] for line in replica.read_log() if line["level"] != "info"]


class WebhookCluster:
    """A control plane and the `podwright serve` processes that its API server calls."""

    _self_managed_tls = False

    def __init__(self, control_plane, *replicas, use_rbac=False):
        self.control_plane, self.api = control_plane, control_plane.api
        self.replicas = list(replicas)
        # Set if there are several replicas. It assigns new connections to them in round-robin order.
        self.load_balancer = None
        self._use_rbac = use_rbac
        self._config, self._has_admission_policy = None, False
        self._cleanup = ExitStack()

    @classmethod
    @contextmanager
    def start(
        cls,
        version,
        *,
        replica_count=1,
        use_rbac=False,
        settings=None,
        controllers=False,
        builtin_plugins=True,
        kubeconfig_factory=None,
        **flags,
    ):
        """Start a control plane of Kubernetes `version`, and yield the cluster once the API server calls the webhook.

        Args:
            replica_count: The number of replicas. With 0, Podwright is not installed.
            use_rbac: Run the replicas as their service account, with the permissions for `settings`, not as admin.
            settings: The initial config.
            controllers: Also run the scheduler, the controller manager and a fake kubelet.
            builtin_plugins: If False, Podwright replaces the Priority and LimitRanger admission plugins.
            kubeconfig_factory: Takes the control plane and returns the path of the replicas' kubeconfig.
            flags: The `*_flags` arguments of ControlPlane.
        """
        with ControlPlane(
            version=version, controllers=controllers, builtin_plugins=builtin_plugins, **flags
        ) as control_plane:
            control_plane.create_namespace(APP_NAME)
            cluster = cls(control_plane, use_rbac=use_rbac)
            with cluster._cleanup:
                if replica_count:
                    kubeconfig = kubeconfig_factory(control_plane) if kubeconfig_factory else None
                    cluster._install_podwright(replica_count, settings or {}, kubeconfig)
                yield cluster

    @property
    def server(self):
        """The first replica, which in most tests is the only one."""
        return self.replicas[0]

    def start_replica(self, *arguments, kubeconfig=None, command=PODWRIGHT_COMMAND):
        """Start and return a replica, without waiting for readiness or adding it to `replicas`."""
        if not kubeconfig and self._use_rbac:
            kubeconfig = self.control_plane.write_kubeconfig(generate_name("replica"), self.create_token())
        replica = WebhookProcess(
            self.control_plane.directory,
            f"--kubeconfig={kubeconfig or self.control_plane.kubeconfig}",
            *arguments,
            command=command,
            self_managed=self._self_managed_tls,
        )
        replica.start()
        self._cleanup.push(replica)
        return replica

    def create_token(self, **spec):
        """Return a new token of Podwright's service account. `spec` is the TokenRequest's."""
        path = build_api_path("ServiceAccount", APP_NAME, APP_NAME) + "/token"
        return self.api.request("POST", path, {"spec": spec}).require_body()["status"]["token"]

    def configure(self, **settings):
        """Replace the config, and wait until every replica has loaded it and its admission policy is enforced."""
        settings = ({} if self.control_plane.builtin_plugins else {"standIn": True}) | settings
        config = Config.model_validate(settings)
        if config == self._config:
            return
        load_counts = {replica: _count_config_loads(replica) for replica in self.replicas}
        self.api.apply(build_config_map(settings))
        wait_until(lambda: all(_count_config_loads(replica) > count for replica, count in load_counts.items()))
        resolver = PolicyResolver(config)
        needs_admission_policy = build_policy_expressions(resolver, PriorityClasses()) is not None
        if needs_admission_policy or self._has_admission_policy:
            admission_policy.wait_until_stored(self.api, resolver)
            admission_policy.wait_until_enforced(self.api)
        self._config, self._has_admission_policy = config, needs_admission_policy

    def register_webhooks(self, *features, port=None):
        """Apply the webhook configurations for `features`, and wait until the API server uses them.

        If `port` is set, the API server calls that loopback port instead of Podwright, which simulates an outage.
        """
        if not self.control_plane.builtin_plugins:
            features = (*features, FEATURE_STAND_IN)
        url = f"https://127.0.0.1:{port or (self.load_balancer or self.server).port}"
        client_config_factory = make_url_client_config_factory(url, (self.server.tls_dir / "ca.crt").read_bytes())
        for manifest in build_webhook_configurations(client_config_factory, APP_NAME, frozenset(features)):
            self.api.apply(manifest)
        if port:
            wait_until(lambda: not self._is_webhook_called())
        elif self.load_balancer:
            wait_until(self._is_webhook_called)
        else:
            self.server.wait_until_called(self.control_plane)

    def unregister_webhooks(self):
        """Delete the webhook configurations, and wait until the API server no longer calls Podwright."""
        for kind, name in WEBHOOK_CONFIGURATION_NAMES.items():
            self.api.delete(kind, name)
        wait_until(lambda: not self._is_webhook_called())

    def wait_for_leader(self):
        """Return the replica that holds the Lease, once there is one."""

        def find_leader():
            return next((replica for replica in self.replicas if replica.fetch_metric("podwright_leader")), None)

        return wait_until(find_leader)

    def fetch_metric(self, name, **labels):
        """Return the sum of the matching series over all replicas."""
        return sum(replica.fetch_metric(name, **labels) for replica in self.replicas)

    def find_log_lines(self, substring):
        """Return the messages of all replicas' log lines that contain `substring`."""
        return [line["msg"] for replica in self.replicas for line in replica.read_log(substring)]

    def create_namespace(self, prefix="ns", labels=None):
        """Create a namespace with a unique name, and return the name."""
        return self.control_plane.create_namespace(generate_name(prefix), labels)

    def try_dry_run_pod(self, namespace, *containers, as_user=None, **spec):
        """Create a pod with `dryRun=All`, and return the response, which may be a denial."""
        pod = builders.build_pod("pod", namespace, *containers, **spec)
        return self.api.try_create(pod, dry_run=True, as_user=as_user)

    def dry_run_pod(self, namespace, *containers, **spec):
        """Create a pod with `dryRun=All`, and return it as admitted. Raise `SandboxError` if it is denied."""
        return self.try_dry_run_pod(namespace, *containers, **spec).require_body()

    def _install_podwright(self, replica_count, settings, kubeconfig):
        if self._use_rbac:
            grant_config_permissions(self.control_plane, settings)
        self.replicas = [self.start_replica("--drain-seconds=0", kubeconfig=kubeconfig) for _ in range(replica_count)]
        for replica in self.replicas:
            replica.child.wait_until(replica.is_ready)
        if replica_count > 1:
            self.load_balancer = self._cleanup.enter_context(TcpProxy(*(replica.port for replica in self.replicas)))
        self.configure(**settings)
        self.register_webhooks()

    def _is_webhook_called(self):
        response = self.try_dry_run_pod("default", builders.build_container(requests={"memory": "1m"}))
        return "resources/milli-bytes" in str(response.warnings)


def _count_config_loads(replica):
    return sum(line["msg"] == "config loaded" for line in replica.read_log("config loaded"))
