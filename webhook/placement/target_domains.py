"""The topology domains for which a new pod gets a preferred node affinity."""

from collections.abc import Collection

import msgspec

from webhook.api.selectors import is_label_key, is_label_value
from webhook.placement.skew import ReplicaDistribution

# For each topology key, the values to prefer.
TargetDomains = dict[str, list[str]]

# A review lists all siblings. Above this replica count, the cost outweighs the effect of one pod.
MAX_TARGETED_REPLICAS = 100


def find_least_populated_domains(distribution: ReplicaDistribution) -> TargetDomains:
    tiers = distribution.rank_destinations(None)
    return build_target_domains(distribution, tiers[0].paths if tiers else [])


def build_target_domains(distribution: ReplicaDistribution, paths: Collection[tuple[str, ...]]) -> TargetDomains:
    """Return the domains of `paths`, without the topology keys for which they are all of the usable ones."""
    domains_by_key = ({path[depth] for path in paths} for depth in range(len(distribution.domain_counts)))
    return {
        counts.topology_key: sorted(domains)
        for counts, domains in zip(distribution.domain_counts, domains_by_key, strict=True)
        if 0 < len(domains) < len(counts.usable_domains)
    }


def parse_target_domains(text: str) -> TargetDomains:
    """Parse `podwright.dev/move-to`. Any client can write it, so an invalid value gives no targets."""
    try:
        targets = msgspec.json.decode(text, type=TargetDomains)
    except msgspec.DecodeError:
        return {}
    is_valid = all(is_label_key(key) and values and all(map(is_label_value, values)) for key, values in targets.items())
    return targets if is_valid else {}
