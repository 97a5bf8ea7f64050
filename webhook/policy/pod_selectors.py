"""Finds the overrides whose `podSelector` matches a pod, without evaluating every selector for every pod."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from webhook.api.meta import Labels
from webhook.policy.config import Override

# A set of overrides, in which bit N stands for `overrides[N]`.
OverrideSet = int

_MAX_CACHE_SIZE = 4096
# Replaces each label value that no selector names. No label can have this value.
_OTHER_VALUE = "*"


class PodSelectorIndex:
    """Caches matches by the labels that the selectors can distinguish, so unique label values share one entry."""

    def __init__(self, overrides: Sequence[Override]) -> None:
        self._selectors = {index: entry.pod_selector for index, entry in enumerate(overrides) if entry.pod_selector}
        self._values_by_key: defaultdict[str, set[str]] = defaultdict(set)
        for selector in self._selectors.values():
            for expression in selector.list_expressions():
                self._values_by_key[expression.key].update(expression.values)
        self._evaluate_cached = lru_cache(_MAX_CACHE_SIZE)(self._evaluate_selectors)

    def find_matches(self, pod_labels: Labels) -> OverrideSet:
        return self._evaluate_cached(
            frozenset(
                (key, value if value in self._values_by_key[key] else _OTHER_VALUE)
                for key, value in pod_labels.items()
                if key in self._values_by_key
            )
        )

    def _evaluate_selectors(self, label_items: frozenset[tuple[str, str]]) -> OverrideSet:
        labels = dict(label_items)
        return sum(1 << index for index, selector in self._selectors.items() if selector.matches_labels(labels))
