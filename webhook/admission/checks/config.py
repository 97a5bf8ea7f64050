"""Warns about a valid config that probably has unintended effects in this cluster."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from webhook.admission.decision import Decision, DeniedBy, Finding
from webhook.admission.snapshot import Snapshot
from webhook.api.meta import Labels, ObjectRef
from webhook.api.priority import PriorityClasses
from webhook.formatting import format_list, quote_text
from webhook.policy.resolver import NamespacePolicy, PolicyResolver


class DefaultPriorityClass(NamedTuple):
    setting: str
    name: str
    value: int

    def __str__(self) -> str:
        return f"pods that get {quote_text(self.name)} ({self.value}) from {self.setting}"


def check_config(resolver: PolicyResolver, snapshot: Snapshot) -> Decision:
    """Return the warnings for a valid config that is being applied."""
    if snapshot.priority_classes is None:
        return Decision()
    missing_class_findings = check_missing_default_classes(resolver, snapshot.priority_classes)
    return Decision(
        findings=[*missing_class_findings, *_check_preemption_risk(resolver, snapshot.priority_classes)],
        # A class that was applied together with the config may not be in the cache yet.
        missing_refs={ObjectRef("PriorityClass")} if missing_class_findings else set(),
    )


def find_highest_preempting_default(
    policies: Iterable[NamespacePolicy], priority_classes: PriorityClasses
) -> DefaultPriorityClass | None:
    """Return the `priority.default` class of `policies` with the highest value that can preempt, or None."""
    defaults = (
        DefaultPriorityClass(policy.get_config_path("priority.default"), default.metadata.name, default.value)
        for policy in policies
        if (default := priority_classes.by_name.get(policy.default_class or ""))
        and default.preemption_policy != "Never"
    )
    return max(defaults, key=lambda default: default.value, default=None)


def _check_preemption_risk(resolver: PolicyResolver, priority_classes: PriorityClasses) -> list[Finding]:
    """Warn from the config alone. `reports/analysis/preemption_risk.py` lists the workloads at risk."""
    highest = find_highest_preempting_default(resolver.list_enforceable_policies(), priority_classes)
    if highest is None or highest.value <= priority_classes.default.value:
        return []
    message = f"{highest} may preempt older, exempt and observed pods at {priority_classes.default.value}"
    remediation = "use a class that never preempts or a globalDefault as the minimum; see podwright doctor"
    return [Finding("priority/outranks", DeniedBy.NONE, message, remediation=remediation)]


def check_missing_default_classes(resolver: PolicyResolver, priority_classes: PriorityClasses) -> list[Finding]:
    defaults = {policy.get_config_path("priority.default"): policy.default_class for policy in resolver.all_policies}
    return [
        Finding(
            "priority/default-missing",
            DeniedBy.NONE,
            f"{setting} is {quote_text(name)}, but there is no such PriorityClass, so pods do not get it",
            remediation="create the class, or change the setting",
        )
        for setting, name in defaults.items()
        if name and name not in priority_classes.by_name
    ]


def check_shadowed_modes(resolver: PolicyResolver, namespaces: Mapping[str, Labels]) -> list[Finding]:
    """Warn about overrides whose `mode` has no effect in a namespace because an earlier override matches first.

    An earlier override that sets its own `mode` is an intentional exception and causes no warning.
    """
    config, overrides = resolver.config, resolver.config.overrides
    shadowed_namespaces = defaultdict(list)
    for namespace, labels in sorted(namespaces.items()):
        matching_indexes = resolver.find_matching_overrides(namespace, labels)
        mode_index = next((index for index in matching_indexes if overrides[index].mode), None)
        if mode_index is not None and mode_index != matching_indexes[0] and overrides[mode_index].mode != config.mode:
            shadowed_namespaces[matching_indexes[0], mode_index].append(namespace)
    return [
        Finding(
            "config/mode-hidden",
            DeniedBy.NONE,
            f"mode: {overrides[mode_index].mode} of overrides[{mode_index}] does not apply to namespace "
            f"{format_list(names, max_items=3)}, since overrides[{first_index}] matches first",
            remediation=(
                f"put an override that sets only that mode before overrides[{first_index}], "
                f"or set a mode in overrides[{first_index}]"
            ),
        )
        for (first_index, mode_index), names in shadowed_namespaces.items()
    ]
