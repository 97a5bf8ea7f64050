"""Compares the `withoutRoom` estimate of `topology` with the number of pods that the scheduler leaves Pending."""

from bench.measure import print_table
from tests.support.scenarios.zone_outage import ClusterProfile, OutageTrial, run_trial
from webhook.sandbox.control_plane import ControlPlane

CLUSTER_PROFILES = {
    "three zones": ClusterProfile(1, zone_count=3, node_count=90, cpu_utilization=0.85),
    "two zones": ClusterProfile(2, zone_count=2, node_count=80, cpu_utilization=0.7),
    "a tainted pool": ClusterProfile(3, zone_count=3, node_count=96, cpu_utilization=0.85, tainted_node_share=0.25),
    "zonal volumes": ClusterProfile(4, zone_count=3, node_count=90, cpu_utilization=0.75, zonal_volume_share=0.4),
    "short of memory": ClusterProfile(
        5,
        zone_count=4,
        node_count=100,
        cpu_utilization=0.8,
        tainted_node_share=0.2,
        zonal_volume_share=0.2,
        max_gib_per_cpu=8,
    ),
}


def run() -> None:
    """Run each profile once at three times its node count, and five times at its own size.

    Evicted pods are recreated in a different order in each trial, which affects a small cluster more.
    """
    large_profiles = {
        name: profile._replace(seed=profile.seed + 100, node_count=3 * profile.node_count)
        for name, profile in CLUSTER_PROFILES.items()
    }
    for profiles, trial_count in ((large_profiles, 1), (CLUSTER_PROFILES, 5)):
        rows = []
        for name, profile in profiles.items():
            trials = [_run_trial_on_new_cluster(profile) for _ in range(trial_count)]
            estimated_total = sum(trial.estimated_pending_count for trial in trials)
            error = estimated_total / sum(trial.pending_count for trial in trials) - 1
            results = "; ".join(f"{trial.estimated_pending_count}, {trial.pending_count}" for trial in trials)
            rows.append([name, profile.node_count, trials[0].pod_count, results, f"{error:+.1%}"])
        print_table("Zone outage", ["cluster", "nodes", "pods", "estimate, Pending", "error"], rows)


def _run_trial_on_new_cluster(profile: ClusterProfile) -> OutageTrial:
    with ControlPlane() as control_plane:
        return run_trial(control_plane, profile, control_plane.create_namespace("shop"))
