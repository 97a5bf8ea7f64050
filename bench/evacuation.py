"""Evacuates one of three zones under about 200 pods, and returns to it."""

from bench.measure import print_table
from tests.support.scenarios.evacuation import run_evacuation, start_zonal_cluster


def run() -> None:
    """Print the counts. Raise if a movable pod stays, or a Deployment that can surge loses a ready replica."""
    with start_zonal_cluster(None) as cluster:
        result = run_evacuation(cluster, cluster.create_namespace(), chart_count=36)
    header = ("pods", "in the zone", "moved", "seconds", "moved back")
    row = result._replace(evacuation_seconds=round(result.evacuation_seconds))
    print_table("Evacuation of a zone, with maxMoves: 20", header, [row])
