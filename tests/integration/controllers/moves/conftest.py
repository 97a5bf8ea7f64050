"""Each module has its own full control plane, with two replicas and the generated RBAC rules."""

import pytest

from tests.support.moves import MOVE_CONFIG, delete_workloads, start_move_cluster
from tests.support.upkeep import configure_upkeep


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with start_move_cluster(kubernetes) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    configure_upkeep(cluster, MOVE_CONFIG)
    yield (name := cluster.create_namespace())
    print(*cluster.find_log_lines(f"{name}/"), sep="\n")  # pytest shows it if the test fails.
    delete_workloads(cluster, name)
    cluster.api.delete("Pod", namespace="kube-system")
