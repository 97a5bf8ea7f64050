"""A bit-sliced index of resource amounts, which compares a request with all nodes without iterating over them.

Slice n is the set of nodes whose amount has bit n set. For example, nodes 0, 1 and 2 with the amounts 5 (0b101),
2 (0b010) and 3 (0b011) give the slices {0, 2}, {1, 2} and {0}. A request is compared from its lowest bit up, by
intersecting with the slice where its bit is 1 and uniting where it is 0. For a request of 3 (0b011), that is
({0, 1, 2} & {0, 2} & {1, 2}) | {0} = {0, 2}.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

# A bitset of nodes: bit n is the node with index n in the `NodeIndex`.
NodeSet = int


def iter_node_indexes(nodes: NodeSet) -> Iterator[int]:
    """Yield the indexes of `nodes` in descending order."""
    while nodes:
        index = nodes.bit_length() - 1
        nodes ^= 1 << index
        yield index


@dataclass
class ResourceIndex:
    # For each resource, entry n is the set of nodes whose amount has bit n set.
    _bit_slices: dict[str, list[NodeSet]] = field(default_factory=dict)

    def copy(self) -> "ResourceIndex":
        return ResourceIndex({resource: list(bit_slices) for resource, bit_slices in self._bit_slices.items()})

    def toggle_amount(self, node_bit: NodeSet, resource: str, amount: int) -> None:
        """XOR `amount` into the value of the node `node_bit`. A second call with the same arguments removes it."""
        bit_slices = self._bit_slices.setdefault(resource, [])
        bit_slices += [0] * (amount.bit_length() - len(bit_slices))
        for bit_index in range(amount.bit_length()):
            if amount >> bit_index & 1:
                bit_slices[bit_index] ^= node_bit

    def get_nodes_fitting(self, requests: Mapping[str, int], candidates: NodeSet) -> NodeSet:
        """Return the `candidates` whose amount of each resource is at least the amount in `requests`."""
        for resource, amount in requests.items():
            bit_slices = self._bit_slices.get(resource, [])
            if amount.bit_length() > len(bit_slices):
                return 0
            # From the least significant bit up, so that a more significant bit overrides the result.
            sufficient_nodes = candidates
            for bit_index, bit_slice in enumerate(bit_slices):
                if amount >> bit_index & 1:
                    sufficient_nodes &= bit_slice
                else:
                    sufficient_nodes |= bit_slice
            candidates &= sufficient_nodes
        return candidates
