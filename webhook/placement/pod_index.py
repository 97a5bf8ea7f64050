"""Finds pods by label selector, and the hard rules that select a pod, without a scan of the namespace."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from webhook.api.meta import Labels, Manifest
from webhook.api.selectors import NAMESPACE_NAME_LABEL, matches_label_selector
from webhook.api.store import Store
from webhook.placement.hard_rules import HardRule, parse_hard_rules
from webhook.placement.records import PodRecord, SharedPodTemplate

# A label's key and value. None stands for any label, and indexes the selectors that require no particular value.
_LabelPair = tuple[str, str] | None


@dataclass(eq=False, slots=True)
class PodGroup:
    """The pods that share one template."""

    template: SharedPodTemplate
    labels: Labels
    rules: list[HardRule]
    pods: dict[str, PodRecord] = field(default_factory=dict)
    # The keys under which `rules` are indexed.
    selected_labels: list[_LabelPair] = field(default_factory=list)


class _NamespaceIndex:
    __slots__ = ("_by_label", "_by_selected_label", "_groups")

    def __init__(self) -> None:
        self._groups: dict[SharedPodTemplate, PodGroup] = {}
        self._by_label: defaultdict[_LabelPair, set[PodGroup]] = defaultdict(set)
        self._by_selected_label: defaultdict[_LabelPair, set[PodGroup]] = defaultdict(set)

    def add_pod(self, pod: PodRecord) -> None:
        group = self._groups.get(pod.template) or self._add_group(pod.template)
        group.pods[pod.name] = pod

    def remove_pod(self, pod: PodRecord) -> None:
        if (group := self._groups.get(pod.template)) and group.pods.pop(pod.name, None) and not group.pods:
            del self._groups[pod.template]
            _remove_group(self._by_label, [None, *group.labels.items()], group)
            _remove_group(self._by_selected_label, group.selected_labels, group)

    def find_groups(self, selector: Manifest) -> Iterator[PodGroup]:
        for label in self._find_most_selective_labels(selector):
            yield from (g for g in self._by_label.get(label, ()) if matches_label_selector(selector, g.labels))

    def find_groups_with_rules_for(self, labels: Labels) -> set[PodGroup]:
        """Return the groups with a rule that may select a pod with `labels`."""
        return {group for label in (None, *labels.items()) for group in self._by_selected_label.get(label, ())}

    def _add_group(self, template: SharedPodTemplate) -> PodGroup:
        pod = template.decode_pod()
        group = self._groups[template] = PodGroup(template, pod.metadata.labels, parse_hard_rules(pod))
        for label in (None, *group.labels.items()):
            self._by_label[label].add(group)
        for rule in group.rules:
            group.selected_labels += self._find_most_selective_labels(rule.selector)
        for label in group.selected_labels:
            self._by_selected_label[label].add(group)
        return group

    def _find_most_selective_labels(self, selector: Manifest) -> list[_LabelPair]:
        """Return labels of which every pod that `selector` matches has exactly one, and few other pods have any."""
        alternatives: list[list[_LabelPair]] = [[label] for label in selector.get("matchLabels", {}).items()]
        alternatives += [
            [(requirement["key"], value) for value in set(requirement.get("values", ()))]
            for requirement in selector.get("matchExpressions", ())
            if requirement["operator"] == "In"
        ]
        return min(
            alternatives, key=lambda labels: sum(len(self._by_label.get(label, ())) for label in labels), default=[None]
        )


class PodIndex:
    """A label index over a pod store. A namespace is indexed by its first query, so an unused index costs nothing."""

    def __init__(self, pods: Store[PodRecord], namespace_labels: Mapping[str, Labels]) -> None:
        self._pods, self._namespace_labels = pods, namespace_labels
        # Keyed by namespace, and whether the index is limited to the pods with hard rules. Every skewed workload needs
        # that one, while the larger index of all pods is built only where a rule must be evaluated.
        self._indexes: dict[tuple[str, bool], _NamespaceIndex] = {}

    def handle_pod_event(self, old: PodRecord | None, new: PodRecord | None) -> None:
        """Apply a change that the store has received since the first query. Applying it twice has no further effect."""
        if not self._indexes or not (pod := new or old):
            return
        for only_with_rules in (False, True):
            if index := self._indexes.get((pod.namespace, only_with_rules)):
                if old and not (new and new.template is old.template):
                    index.remove_pod(old)
                if new and (new.template.may_have_hard_rules or not only_with_rules):
                    index.add_pod(new)
                if not self._pods.list_by_namespace(pod.namespace):
                    del self._indexes[pod.namespace, only_with_rules]

    def clear(self) -> None:
        """Discard the index. Call it when pod events are no longer delivered."""
        self._indexes.clear()

    def find_selected_pods(self, rule: HardRule) -> Iterator[PodRecord]:
        candidates = rule.namespaces if rule.namespace_selector is None else self._pods.list_namespaces()
        for namespace in set(candidates):
            if self._covers_namespace(rule, namespace):
                for group in self._get_index(namespace, only_with_rules=False).find_groups(rule.selector):
                    yield from group.pods.values()

    def find_rules_selecting(self, namespace: str, labels: Labels) -> Iterator[tuple[HardRule, PodGroup]]:
        """Yield each rule of a pod in `namespace` that selects a pod with `labels` there, and the pods that have it."""
        for group in self._get_index(namespace, only_with_rules=True).find_groups_with_rules_for(labels):
            yield from ((rule, group) for rule in group.rules if self.selects_pod(rule, namespace, labels))

    def selects_pod(self, rule: HardRule, namespace: str, labels: Labels) -> bool:
        return self._covers_namespace(rule, namespace) and matches_label_selector(rule.selector, labels)

    def _covers_namespace(self, rule: HardRule, namespace: str) -> bool:
        if namespace in rule.namespaces:
            return True
        labels = self._namespace_labels.get(namespace) or {NAMESPACE_NAME_LABEL: namespace}
        return rule.namespace_selector is not None and matches_label_selector(rule.namespace_selector, labels)

    def _get_index(self, namespace: str, *, only_with_rules: bool) -> _NamespaceIndex:
        if (index := self._indexes.get((namespace, only_with_rules))) is None:
            index = self._indexes[namespace, only_with_rules] = _NamespaceIndex()
            for pod in self._pods.list_by_namespace(namespace):
                if pod.template.may_have_hard_rules or not only_with_rules:
                    index.add_pod(pod)
        return index


def _remove_group(index: dict[_LabelPair, set[PodGroup]], labels: list[_LabelPair], group: PodGroup) -> None:
    for label in set(labels):
        index[label].remove(group)
        if not index[label]:
            del index[label]
