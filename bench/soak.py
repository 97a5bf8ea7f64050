"""Memory growth over one million distinct reviews."""

from bench import clusters
from bench.measure import print_table, read_resident_megabytes

_WARM_UP_REVIEWS, _REVIEWS_PER_STEP, _STEP_COUNT = 20_000, 250_000, 4


def run() -> None:
    with clusters.start_cluster(namespace_count=10) as cluster, cluster.build_server() as server:
        target = clusters.build_load_target(server, cluster.build_reviews())
        target.send_requests(_WARM_UP_REVIEWS)
        resident_megabytes = [read_resident_megabytes(target.pid)]
        for _ in range(_STEP_COUNT):
            target.send_requests(_REVIEWS_PER_STEP)
            resident_megabytes.append(read_resident_megabytes(target.pid))
    rows = [
        (f"{step * _REVIEWS_PER_STEP:,}", f"{megabytes:.1f}", f"{megabytes / resident_megabytes[0] - 1:+.1%}")
        for step, megabytes in enumerate(resident_megabytes)
    ]
    print_table(f"Memory after {_WARM_UP_REVIEWS:,} warm-up reviews", ("reviews", "resident MB", "growth"), rows)
