"""The benchmark's interrupted moves, with 10 combinations instead of 100."""

from tests.support.scenarios.move_interruptions import generate_sample_interruptions, run_interruptions


def test_interrupted_move_leaves_only_desired_pods_of_current_revision(cluster, request):
    run_interruptions(cluster, generate_sample_interruptions(seed=request.config.option.cases))
