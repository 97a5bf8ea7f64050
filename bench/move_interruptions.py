"""Interrupts a move in every state with every disruption, with and without a kill of the leader."""

from bench.measure import print_table
from tests.support.moves import start_move_cluster
from tests.support.scenarios.move_interruptions import generate_all_interruptions, run_interruptions


def run() -> None:
    """Print the number of interruptions. Raise at the first one that does not end with exactly the desired pods."""
    interruptions = generate_all_interruptions(seed=1)
    with start_move_cluster(None) as cluster:
        run_interruptions(cluster, interruptions)
    row = (
        len(interruptions),
        sum(interruption.kills_leader for interruption in interruptions),
        sum(interruption.has_autoscaler for interruption in interruptions),
    )
    header = ("interruptions", "with the leader killed", "with an autoscaler")
    print_table("Interrupted moves that ended with exactly the desired pods", header, [row])
