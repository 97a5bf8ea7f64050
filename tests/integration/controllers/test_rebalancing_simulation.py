"""The benchmark's rebalancing simulation, with 4 Deployments instead of 20."""

from tests.support.scenarios.rebalancing_simulation import (
    assert_moves_were_harmless,
    simulate_rebalancing,
    start_simulation_cluster,
)
from tests.support.upkeep import IMBALANCED_NODES
from tests.support.webhook_cluster import list_logged_problems
from webhook.api.selectors import ZONE_LABEL
from webhook.sandbox.builders import RACK_LABEL


def test_move_removes_zone_and_rack_skew_without_availability_drops(kubernetes):
    topology_keys = [ZONE_LABEL, RACK_LABEL]
    with start_simulation_cluster(kubernetes, topology_keys, "move") as cluster:
        result = simulate_rebalancing(cluster, IMBALANCED_NODES, topology_keys, "move", deployment_count=4)
        rollback_count = cluster.fetch_metric("podwright_moves_total", outcome="undone")
        assert [message for replica in cluster.replicas for message in list_logged_problems(replica)] == []
    print(result)
    assert_moves_were_harmless(result, "imbalanced")
    # The ReplicaSet deletes the old pod of a move. Only a rollback evicts, and then the standby.
    assert result.eviction_count <= rollback_count
