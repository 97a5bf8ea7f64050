"""Tests a node that stops responding without closing its connections."""

import json

from tests.e2e.cluster import TIMEOUT_SECONDS, get_name, is_ready
from tests.support.installed import MUTATE_ALL_CONFIG
from tests.support.wait import wait_until
from webhook.install.names import APP_NAME, VALIDATING_CONFIGURATION_NAME

VALIDATING_CONFIGURATION = ("validatingwebhookconfiguration", VALIDATING_CONFIGURATION_NAME)


def ensure_replicas_on_distinct_nodes(cluster):
    """Restart the replicas if a drain has left both on one node."""
    old_replicas = cluster.fetch_replicas()
    if len({pod["spec"]["nodeName"] for pod in old_replicas.values()}) == 1:
        cluster.run_kubectl("rollout", "restart", f"deployment/{APP_NAME}", f"--namespace={APP_NAME}")
        wait_until(lambda: not old_replicas.keys() & cluster.fetch_replicas().keys(), TIMEOUT_SECONDS)


def fetch_ca_bundle(cluster):
    return cluster.get(*VALIDATING_CONFIGURATION)["webhooks"][0]["clientConfig"].get("caBundle")


def test_other_replica_leads_and_mutates_when_leader_node_is_frozen(cluster, namespace):
    cluster.install_podwright(**MUTATE_ALL_CONFIG)
    ensure_replicas_on_distinct_nodes(cluster)
    cluster.wait_for_mutation(namespace)
    old_leader, ca_bundle = wait_until(cluster.find_leader, TIMEOUT_SECONDS), fetch_ca_bundle(cluster)
    old_leader_name, frozen_node = get_name(old_leader), old_leader["spec"]["nodeName"]
    [other_name] = cluster.fetch_replicas().keys() - {old_leader_name}

    def has_other_replica_acquired_lease():
        # The Service still routes to the frozen replica. A pod may be unmutated, but `dry_run_pod` fails on a denial.
        cluster.dry_run_pod(namespace)
        leader = cluster.find_leader()
        return leader and get_name(leader) == other_name

    with cluster.freeze_node(frozen_node):
        wait_until(has_other_replica_acquired_lease, TIMEOUT_SECONDS)
        # Only a leader restores the caBundle.
        patch = json.dumps([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}])
        cluster.run_kubectl("patch", *VALIDATING_CONFIGURATION, "--type=json", f"--patch={patch}")
        assert wait_until(lambda: fetch_ca_bundle(cluster), TIMEOUT_SECONDS) == ca_bundle
        wait_until(lambda: not is_ready(cluster.fetch_replicas()[old_leader_name]), TIMEOUT_SECONDS)
        cluster.wait_for_mutation(namespace)

    wait_until(lambda: "lost the Lease" in cluster.fetch_replica_log(old_leader_name), TIMEOUT_SECONDS)
    wait_until(lambda: all(map(is_ready, cluster.fetch_replicas().values())), TIMEOUT_SECONDS)
    assert get_name(cluster.find_leader()) == other_name
