"""Failures of controllers and background tasks do not affect admission."""

import sys

from tests.support.wait import wait_until
from tests.support.webhook_cluster import WebhookCluster, get_applied_annotation
from webhook.install.admission_policy import ADMISSION_POLICY_NAME
from webhook.sandbox import builders
from webhook.sandbox.server import WebhookProcess, build_config_map

# The real server, in which one controller raises three times and one background task always raises.
FAULT_INJECTION_SCRIPT = """
import itertools
from webhook.cli.main import main
from webhook.controllers.admission_policy import AdmissionPolicyController
from webhook.server.tls import ServingCertificate

reconcile, call_counter = AdmissionPolicyController.reconcile, itertools.count()

async def fail_three_times(self, key):
    if next(call_counter) < 3:
        raise KeyError("hunter2")
    await reconcile(self, key)

async def fail_always(self):
    raise IndexError("hunter2")

AdmissionPolicyController.reconcile, ServingCertificate.poll_source = fail_three_times, fail_always
main()
"""
# The real server with in-cluster credentials, which reads the token file for every request.
IN_CLUSTER_SCRIPT_TEMPLATE = """
import datetime, os
from kubernetes.aio.config import incluster_config
from webhook.cli.main import main

os.environ |= {{"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "{port}"}}
incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME = {token!r}, {ca!r}
zero_period = property(lambda _: datetime.timedelta(0), lambda *_: None)
incluster_config.InClusterConfigLoader._token_refresh_period = zero_period
main()
"""


def test_no_replica_leads_when_install_namespace_is_missing(control_plane):
    kubeconfig_flag = f"--kubeconfig={control_plane.kubeconfig}"
    with (
        WebhookProcess(control_plane.directory, kubeconfig_flag) as first_replica,
        WebhookProcess(control_plane.directory, kubeconfig_flag) as second_replica,
    ):
        for replica in (first_replica, second_replica):
            wait_until(lambda replica=replica: replica.read_log('acquire or renew the Lease: namespaces \\"podwright'))
            assert replica.fetch_metric("podwright_leader") == 0


def test_failing_controller_is_counted_and_retried_while_admission_continues(control_plane):
    control_plane.create_namespace("podwright")
    control_plane.api.create(builders.build_priority_class("standard", 100))
    control_plane.api.apply(build_config_map({"priority": {"default": "standard", "allowed": []}}))
    with WebhookProcess(
        control_plane.directory,
        f"--kubeconfig={control_plane.kubeconfig}",
        command=(sys.executable, "-c", FAULT_INJECTION_SCRIPT),
    ) as server:
        server.register_webhooks(control_plane)
        wait_until(lambda: control_plane.api.get("ValidatingAdmissionPolicyBinding", ADMISSION_POLICY_NAME))
        assert server.fetch_metric("podwright_controller_errors_total", controller="guard") == 3
        wait_until(lambda: len(server.read_log("a background task failed")) >= 2)
        assert get_applied_annotation(WebhookCluster(control_plane, server).dry_run_pod("default"))
        assert "hunter2" not in str(server.read_log())
        WebhookCluster(control_plane, server).unregister_webhooks()


def test_admission_continues_when_token_file_becomes_empty(control_plane, tmp_path):
    control_plane.create_namespace("podwright")
    control_plane.api.apply(build_config_map({"limits": {"defaults": {"requests": {"cpu": "10m"}}}}))
    (token_file := tmp_path / "token").write_text(control_plane.token)
    command = (
        sys.executable,
        "-c",
        IN_CLUSTER_SCRIPT_TEMPLATE.format(
            port=control_plane.port, token=str(token_file), ca=str(control_plane.directory / "ca.crt")
        ),
    )
    with WebhookProcess(control_plane.directory, command=command) as server:
        server.register_webhooks(control_plane)
        token_file.write_text("")
        wait_until(lambda: server.read_log("cannot acquire or renew the Lease"))
        assert get_applied_annotation(WebhookCluster(control_plane, server).dry_run_pod("default"))
