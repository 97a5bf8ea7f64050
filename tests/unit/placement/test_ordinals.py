import random
from collections import Counter

from webhook.placement.ordinals import assign_domains


def test_assign_domains_starts_in_different_domains_for_different_sets():
    assert {assign_domains(f"db-{index}", [0], "abc", {})[0] for index in range(20)} == set("abc")


def test_assign_domains_is_even_when_admission_and_scheduling_interleave():
    rng = random.Random(1)
    for index in range(500):
        placed = dict(enumerate(rng.choice(["", "a", "aab", "abc", "cc", "bbc"])))
        replicas = rng.randint(6, 12)
        new_ordinals, admitted = rng.sample(range(len(placed), replicas), replicas - len(placed)), {}
        for ordinal in new_ordinals:
            unplaced = set(range(replicas)) - placed.keys()
            admitted[ordinal] = assign_domains(f"db-{index}", unplaced, "abc", Counter(placed.values()))[ordinal]
            placed |= {other: domain for other, domain in admitted.items() if rng.random() < 0.3}
        counts = Counter((placed | admitted).values())
        assert max(counts.values()) - min(counts[domain] for domain in "abc") <= 1, (index, placed, admitted)
