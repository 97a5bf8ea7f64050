"""The pod annotations and labels that Podwright reads or writes."""

from collections.abc import Mapping

# Lists each rule that mutated the pod at admission, with its source.
APPLIED_ANNOTATION = "podwright.dev/applied"
# With the value "off", the pod is not spread, and is moved only by an evacuation.
SPREAD_ANNOTATION = "podwright.dev/spread"
# "true" or "false": whether the workload needs a majority of its replicas, regardless of its kind.
QUORUM_ANNOTATION = "podwright.dev/quorum"
# The holder identity in the Leases that reserve the pod's host ports. Also the key of a label on those Leases.
RESERVATION_KEY = "podwright.dev/claim"
# The LimitRanger plugin lists the defaults that it applied here.
LIMIT_RANGER_ANNOTATION = "kubernetes.io/limit-ranger"

# A ReplicaSet deletes the pod with the lowest cost first.
DELETION_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
# A copy of the cost that Podwright wrote. If the two differ, another client manages the pod's deletion cost.
MANAGED_COST_ANNOTATION = "podwright.dev/deletion-cost"
# Podwright's other costs are positive, and a pod without a cost has 0.
EVACUATION_DELETION_COST = -1
HAND_OVER_DELETION_COST = -2

TEMPLATE_HASH_LABEL = "pod-template-hash"
# Marks the standby pod of a move. The value is the pod's template hash.
MOVING_LABEL = "podwright.dev/moving"
# The target domains of a standby pod: JSON, with a list of values for each topology key.
MOVE_TO_ANNOTATION = "podwright.dev/move-to"

# Annotations that opt a pod out of eviction, each with the one value that allows eviction.
EVICTION_OPT_OUT_ANNOTATIONS = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
    "karpenter.sh/do-not-disrupt": "false",
    "karpenter.sh/do-not-evict": "false",
    "descheduler.alpha.kubernetes.io/prefer-no-eviction": "false",
}


def parse_applied_annotation(annotations: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the (rule, source) pairs in the `podwright.dev/applied` annotation."""
    entries = (entry.partition(": ") for entry in annotations.get(APPLIED_ANNOTATION, "").split("; ") if entry)
    return [(rule, source) for rule, _, source in entries]
