import json
import os
from pathlib import Path

import pytest

from tests.e2e.cluster import KindCluster
from tests.e2e.runner import CLUSTER_ENV_VAR, MARKER_CONFIG_MAP, ClusterDescription
from webhook.install.names import APP_NAME


@pytest.fixture(scope="session")
def cluster():
    """The runner's cluster. Each test installs Podwright with the config that it needs."""
    if CLUSTER_ENV_VAR not in os.environ:
        pytest.exit("This suite runs only on a cluster created by its runner: `make test-kind`.", 2)
    cluster = KindCluster(ClusterDescription(**json.loads(Path(os.environ[CLUSTER_ENV_VAR]).read_text())))
    marker = cluster.get("configmap", MARKER_CONFIG_MAP, "kube-system")
    if not marker or marker["data"]["nonce"] != cluster.description.nonce:
        pytest.exit("The kubeconfig points to a cluster that the runner did not create.", 2)
    return cluster


@pytest.fixture
def namespace(cluster):
    name = cluster.create_namespace()
    yield name
    cluster.run_kubectl("delete", "namespace", name, "--wait=false")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Add the cluster's state to the report of a failed test, since the runner deletes the cluster."""
    report = yield
    if report.failed and call.when == "call" and (cluster := item.funcargs.get("cluster")):
        for arguments in (
            ("get", "nodes,pods", "--all-namespaces", "--output=wide"),
            ("events", f"--namespace={item.funcargs.get('namespace', APP_NAME)}"),
            ("logs", f"--namespace={APP_NAME}", f"--selector=app.kubernetes.io/name={APP_NAME}", "--tail=30"),
        ):
            result = cluster.run_kubectl(*arguments, "--request-timeout=30s", check=False)
            report.sections.append((f"kubectl {arguments[0]}", result.stdout + result.stderr))
    return report
