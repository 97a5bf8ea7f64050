"""Assigns a domain to each unplaced member of a Parallel StatefulSet, so that concurrent admissions agree.

Each ordinal has a default domain: (hash of the set's name + ordinal) modulo the domain count. A member keeps it unless
another domain would have fewer members. For example, a set at 2/1/0 that grows to six would reach 3/2/1 by default, so
the new member whose default is the first domain gets the third, which gives 2/2/2.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping


def assign_domains(
    set_name: str, ordinals: Iterable[int], domains: Iterable[str], placed_counts: Mapping[str, int]
) -> dict[int, str]:
    """Return one of `domains` for each of `ordinals`. `placed_counts` has the other members' count by domain."""
    in_order = sorted(domains)
    offset = zlib.crc32(set_name.encode()) % len(in_order)
    in_order = in_order[offset:] + in_order[:offset]
    assignment = {ordinal: in_order[ordinal % len(in_order)] for ordinal in ordinals}
    counts = Counter(placed_counts) + Counter(assignment.values())
    # The highest ordinals are reassigned first, since they are the least likely to have been admitted.
    for ordinal in sorted(assignment, reverse=True):
        default_domain, least_populated = assignment[ordinal], min(in_order, key=counts.__getitem__)
        if counts[default_domain] > counts[least_populated] + 1:
            counts.update({default_domain: -1, least_populated: 1})
            assignment[ordinal] = least_populated
    return assignment
