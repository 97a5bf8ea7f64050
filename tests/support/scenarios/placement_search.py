"""Compares `Feasibility.is_skewed` with an exhaustive search of all placements on small generated clusters.

The search shares no code with the product. A placement is legal if it violates no hard rule, except that a constraint
may keep a skew that it has already. The workload `web` moves, and the pods of `other` stay where they are.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from tests.support.placement import (
    build_affinity,
    build_feasibility,
    build_hard_constraint,
    build_node_index,
    build_workload_on_nodes,
)
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox.builders import RACK_LABEL, build_container, build_node

# A node's name starts with its zone and its rack.
NAME_PREFIX_LENGTHS = {ZONE_LABEL: 1, RACK_LABEL: 2, HOSTNAME_LABEL: 3}
SELECTORS = {"web": {"app": "web"}, "other": {"app": "other"}, "both": {"service": "cart"}}


@dataclass
class PlacementCase:
    cpu_by_node: dict
    cordoned_nodes: set
    cpu_request: int
    topology_keys: list
    other_nodes: list
    # Each is None, or a topology key and a key of SELECTORS.
    affinity: tuple | None
    anti_affinity: tuple | None
    constraint: tuple | None

    def count_selected_pods(self, rule, placement):
        key, selected = rule
        nodes = [*(placement if selected != "other" else ()), *(self.other_nodes if selected != "web" else ())]
        return Counter(get_domain(node, key) for node in nodes)

    def count_matches(self, rule, placement, node):
        """Return the number of other pods that `rule` selects in the domain of the replica on `node`."""
        return self.count_selected_pods(rule, placement)[get_domain(node, rule[0])] - (rule[1] != "other")

    def compute_constraint_skew(self, placement):
        counts = self.count_selected_pods(self.constraint, placement)
        values = [counts[get_domain(node, self.constraint[0])] for node in self.cpu_by_node]
        return max(values) - min(values)

    def is_legal(self, placement, max_constraint_skew):
        return (
            all(count * self.cpu_request <= self.cpu_by_node[node] for node, count in Counter(placement).items())
            and not (
                self.anti_affinity and any(self.count_matches(self.anti_affinity, placement, n) for n in placement)
            )
            and (not self.affinity or all(self.count_matches(self.affinity, placement, node) for node in placement))
            and (not self.constraint or self.compute_constraint_skew(placement) <= max_constraint_skew)
        )

    def list_usable_nodes(self, placement):
        nodes = [n for n, cpu in self.cpu_by_node.items() if cpu >= self.cpu_request and n not in self.cordoned_nodes]
        if not self.affinity:
            return nodes
        counts = self.count_selected_pods(self.affinity, placement)
        return [node for node in nodes if counts[get_domain(node, self.affinity[0])]]

    def compute_excess(self, placement, usable_nodes):
        """Return, for each topology key, the replicas above the even share if they exceed maxSkew 1."""
        keys = dict.fromkeys([*self.topology_keys, *(self.constraint or ())[:1]])
        excess = []
        for key in (key for key in (ZONE_LABEL, RACK_LABEL) if key in keys):
            counts, domains = Counter(get_domain(n, key) for n in placement), {get_domain(n, key) for n in usable_nodes}
            share = math.ceil(len(placement) / max(len(domains), 1))
            is_within_max_skew = max(counts.values()) - min((counts[domain] for domain in domains), default=0) <= 1
            excess.append(0 if is_within_max_skew else sum(max(count - share, 0) for count in counts.values()))
        return excess

    def has_better_placement(self, placement):
        usable_nodes = self.list_usable_nodes(placement)
        excess = self.compute_excess(placement, usable_nodes)
        max_skew = max(1, self.compute_constraint_skew(placement)) if self.constraint else 0
        return any(excess) and any(
            all(node in usable_nodes for node in Counter(candidate) - Counter(placement))
            and self.compute_excess(candidate, usable_nodes) < excess
            and self.is_legal(candidate, max_skew)
            for candidate in itertools.combinations_with_replacement(self.cpu_by_node, len(placement))
        )

    def is_skewed_for_product(self, placement):
        fields = {"affinity": {}, "containers": [build_container(requests={"cpu": str(self.cpu_request)})]}
        for kind, rule in (("podAffinity", self.affinity), ("podAntiAffinity", self.anti_affinity)):
            if rule:
                fields["affinity"] |= build_affinity(kind, rule[0], **SELECTORS[rule[1]])["affinity"]
        if self.constraint:
            fields |= build_hard_constraint(self.constraint[0], SELECTORS[self.constraint[1]])
        node_fields = {
            name: {
                "spec": {"unschedulable": name in self.cordoned_nodes},
                "status": build_node(name, cpu=str(cpu))["status"],
            }
            for name, cpu in self.cpu_by_node.items()
        }
        return build_feasibility(
            build_workload_on_nodes(*placement, labels=SELECTORS["both"], **fields),
            build_node_index(*node_fields, **node_fields),
            dict.fromkeys(self.topology_keys, 1),
            [build_workload_on_nodes(*self.other_nodes, name="other", labels=SELECTORS["both"])],
        ).is_skewed


def get_domain(node_name, topology_key):
    return node_name[: NAME_PREFIX_LENGTHS[topology_key]]


def generate_case(rng):
    names = sorted(
        rng.sample([f"{zone}{rack}{host}" for zone in "abc" for rack in "12" for host in "12"], rng.randint(3, 7))
    )

    def generate_rule(probability):
        return (
            (rng.choice(list(NAME_PREFIX_LENGTHS)), rng.choice(list(SELECTORS))) if rng.random() < probability else None
        )

    return PlacementCase(
        cpu_by_node={name: rng.choice([1, 2, 4, 8, 8]) for name in names},
        cordoned_nodes={name for name in names if rng.random() < 0.1},
        cpu_request=rng.choice([1, 1, 2, 4]),
        topology_keys=rng.choice([[ZONE_LABEL], [ZONE_LABEL], [ZONE_LABEL, RACK_LABEL]]),
        other_nodes=rng.choices(names, k=rng.randint(1, 3)),
        affinity=generate_rule(0.25),
        anti_affinity=generate_rule(0.5),
        constraint=generate_rule(0.5),
    )


def compare_with_search(rng, case_count):
    """Return how often the product and the search agree and differ on `case_count` uneven, running placements."""
    outcomes = Counter()
    while outcomes.total() < case_count:
        case = generate_case(rng)
        placement = rng.choices(list(case.cpu_by_node), k=rng.randint(2, 5))
        if not case.is_legal(placement, math.inf) or not any(case.compute_excess(placement, case.cpu_by_node)):
            continue
        match case.is_skewed_for_product(placement), case.has_better_placement(placement):
            case True, True:
                outcomes["both skewed"] += 1
            case False, False:
                outcomes["neither skewed, although uneven"] += 1
            case True, False:
                outcomes["false alarm"] += 1
            case False, True:
                outcomes["missed"] += 1
    return outcomes
