import os
import re
import signal
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from tests.support.paths import REPOSITORY_ROOT
from tests.support.webhook_cluster import WebhookCluster
from webhook.errors import PodwrightError
from webhook.sandbox import binaries
from webhook.sandbox.control_plane import ControlPlane

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--kubernetes", default=binaries.DEFAULT_VERSION, help="the Kubernetes minor version")
    parser.addoption("--cases", type=int, default=300, help="the number of generated cases in differential tests")


@pytest.fixture(scope="session")
def kubernetes(request):
    """The Kubernetes version under test. If its binaries are unavailable, tests are skipped, or fail in CI."""
    try:
        bin_directory = binaries.ensure_control_plane(request.config.getoption("--kubernetes"))
    except PodwrightError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    # KUBEBUILDER_ASSETS overrides the option, so ask the binary.
    version_text = subprocess.check_output([bin_directory / "kube-apiserver", "--version"], text=True)
    return re.search(r"v(1\.[0-9]+)", version_text)[1]


@pytest.fixture(scope="module")
def control_plane(kubernetes):
    """An unmodified API server without controllers or Podwright."""
    with ControlPlane(version=kubernetes, controllers=False) as control_plane:
        yield control_plane


@pytest.fixture(scope="module")
def cluster(kubernetes):
    """Podwright on an unmodified API server without controllers."""
    with WebhookCluster.start(kubernetes) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def scheduled_cluster(kubernetes):
    """Podwright on a control plane with the scheduler and the controller manager."""
    with WebhookCluster.start(kubernetes, controllers=True) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def corpus():
    """The directory of third-party manifests, which is stored outside the repository."""
    directory = REPOSITORY_ROOT.parent / "shared" / "corpus"
    if not directory.is_dir():
        pytest.skip("the directory ../shared/corpus does not exist")
    return directory
