"""A pod's hard scheduling rules that select other pods: required (anti-)affinity and `DoNotSchedule` constraints."""

from enum import Enum
from typing import NamedTuple

from webhook.api.meta import Labels, Manifest
from webhook.api.pod import Pod


class HardRuleKind(Enum):
    AFFINITY = "required pod affinity"
    ANTI_AFFINITY = "required pod anti-affinity"
    SPREAD = "DoNotSchedule constraint"


class HardRule(NamedTuple):
    kind: HardRuleKind
    topology_key: str
    selector: Manifest
    # The rule selects pods in these namespaces, and in those that `namespace_selector` matches.
    namespaces: tuple[str, ...]
    namespace_selector: Manifest | None = None
    # The whole topology spread constraint, if `kind` is SPREAD.
    constraint: Manifest = {}

    def __str__(self) -> str:
        return f"{self.kind.value} on {self.topology_key}"


def parse_hard_rules(pod: Pod) -> list[HardRule]:
    """Return the hard rules of a stored pod. A rule without a label selector selects no pod, and is omitted."""
    own_namespace, affinity = (pod.metadata.namespace,), pod.spec.affinity
    rules = [
        HardRule(HardRuleKind.SPREAD, constraint["topologyKey"], selector, own_namespace, constraint=constraint)
        for constraint in pod.spec.topology_spread_constraints
        if constraint.get("whenUnsatisfiable") == "DoNotSchedule"
        # In a constraint, unlike in an affinity term, the scheduler counts no pod for an empty selector.
        and (selector := _build_spread_selector(constraint, pod.metadata.labels))
    ]
    if affinity:
        for kind, terms in (
            (HardRuleKind.AFFINITY, affinity.pod_affinity),
            (HardRuleKind.ANTI_AFFINITY, affinity.pod_anti_affinity),
        ):
            rules += [
                HardRule(
                    kind,
                    term.topology_key,
                    term.label_selector,
                    term.namespaces or (own_namespace if term.namespace_selector is None else ()),
                    term.namespace_selector,
                )
                for term in (terms.required if terms else ())
                if term.label_selector is not None
            ]
    return rules


def _build_spread_selector(constraint: Manifest, labels: Labels) -> Manifest:
    """Merge `matchLabelKeys` into the selector. The API server does that itself only from Kubernetes 1.34."""
    selector: Manifest = constraint.get("labelSelector") or {}
    own_values = {key: labels[key] for key in constraint.get("matchLabelKeys", ()) if key in labels}
    return selector | {"matchLabels": selector.get("matchLabels", {}) | own_values} if own_values else selector
