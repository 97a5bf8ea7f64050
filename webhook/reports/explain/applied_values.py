"""Finds the values that Podwright set on stored pods, and the setting behind each.

`podwright.dev/applied` records only rules and their settings, such as "limits: limits.defaults". A value belongs to one
of them if the workload's next pod would get it from that setting, or else if the pod's client did not submit it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from webhook.admission.decision import Reason
from webhook.admission.prediction import Prediction
from webhook.admission.rules import host_ports, preferred_affinity
from webhook.admission.rules.limits.repair import is_set_by_limit_ranger
from webhook.api.annotations import TEMPLATE_HASH_LABEL, parse_applied_annotation
from webhook.api.defaulting import collect_resource_values
from webhook.api.json_pointer import split_pointer
from webhook.api.meta import Manifest
from webhook.reports.change_descriptions import describe_change
from webhook.reports.live.pod_diff import PREFERRED_AFFINITY_KEY, REQUIRED_AFFINITY_KEY
from webhook.reports.live.pod_reconstruction import reconstruct_submitted_pod

_NODE_AFFINITY_PATH = "/spec/affinity/nodeAffinity"
_UNIDENTIFIED_VALUE = "a value that cannot be identified"


class AppliedValue(Struct):
    rule: str
    # Several settings, separated by commas, if the pod records several for `rule` and the config has changed since.
    setting: str
    description: str
    # A JSON pointer and its value in the first of `pods`. Both are None if the value cannot be identified.
    path: str | None = None
    value: Any = None
    pods: list[str] = []


def list_applied_values(pods: Iterable[Manifest], prediction: Prediction | None) -> list[AppliedValue]:
    """Return each distinct value that Podwright set on `pods`. `prediction` is that of their workload's next pod."""
    predicted_reasons = {
        description: change.reason
        for change in (prediction.decision.changes if prediction else ())
        for description in describe_change(change.path, change.value, prediction.pod if prediction else {})
    }
    values: dict[tuple[str, str], AppliedValue] = {}
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"]):
        pod_values = {(value.setting, value.description): value for value in _iter_pod_values(pod, predicted_reasons)}
        for key, value in pod_values.items():
            values.setdefault(key, value).pods.append(pod["metadata"]["name"])
    return list(values.values())


def _iter_pod_values(pod: Manifest, predicted_reasons: Mapping[str, Reason]) -> Iterator[AppliedValue]:
    entries = parse_applied_annotation(pod["metadata"].get("annotations", {}))
    settings_by_rule = defaultdict(list)
    for rule, setting in entries:
        settings_by_rule[rule].append(setting)
    unidentified_entries = dict.fromkeys(entries)
    submitted_descriptions = {value.description for value in _iter_settable_values(reconstruct_submitted_pod(pod))}
    for value in _iter_settable_values(pod):
        if value.rule == "priority" and "critical" in settings_by_rule:
            value.rule = "critical"
        settings, reason = settings_by_rule.get(value.rule, []), predicted_reasons.get(value.description)
        if reason and reason.source in settings:
            settings = [reason.source]
        elif not settings or value.description in submitted_descriptions or _can_have_other_origin(value, pod):
            continue
        for setting in settings:
            unidentified_entries.pop((value.rule, setting), None)
        value.setting = ", ".join(settings)
        yield value
    yield from (AppliedValue(rule, setting, _UNIDENTIFIED_VALUE) for rule, setting in unidentified_entries)


def _can_have_other_origin(value: AppliedValue, pod: Manifest) -> bool:
    """Return True for a default of the API server, and for a selector, in which field ownership is not tracked."""
    match split_pointer(value.path or "")[1:]:
        case [list_name, index, "resources", ("requests" | "limits") as resource_field, resource]:
            container_name = pod["spec"][list_name][int(index)]["name"]
            annotations = pod["metadata"].get("annotations", {})
            return is_set_by_limit_ranger(annotations, container_name, resource_field, resource)
        case ["tolerations", _]:
            return str(value.value.get("key")).startswith("node.kubernetes.io/")
        case ["resources", *_] | ["topologySpreadConstraints", _, "labelSelector", *_]:
            return True
    return False


def _iter_settable_values(pod: Manifest) -> Iterator[AppliedValue]:
    """Yield each value of `pod` in a field that a rule can set, without its setting."""
    for rule, path, value in _iter_settable_fields(pod["spec"]):
        yield from (AppliedValue(rule, "", text, path, value) for text in describe_change(path, value, pod))


def _iter_settable_fields(spec: Manifest) -> Iterator[tuple[str, str, Any]]:
    """Yield the rule, JSON pointer and value of each field, as that rule would record its change."""
    for key in ("priorityClassName", "priority", "preemptionPolicy"):
        if key in spec:
            yield "priority", f"/spec/{key}", spec[key]
    for path, quantity in collect_resource_values({"spec": spec}).items():
        yield "limits", path, quantity
    for path, constraint in _iter_list_items("/spec", spec, "topologySpreadConstraints"):
        yield "spread", path, constraint
        if revision := constraint.get("labelSelector", {}).get("matchLabels", {}).get(TEMPLATE_HASH_LABEL):
            yield "spread", f"{path}/labelSelector/matchLabels/{TEMPLATE_HASH_LABEL}", revision
    for path, toleration in _iter_list_items("/spec", spec, "tolerations"):
        yield "dedicated", path, toleration
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    required_path, required = f"{_NODE_AFFINITY_PATH}/{REQUIRED_AFFINITY_KEY}", affinity.get(REQUIRED_AFFINITY_KEY, {})
    for term_path, term in _iter_list_items(required_path, required, "nodeSelectorTerms"):
        for rule, key in (("dedicated", "matchExpressions"), (host_ports.RULE_NAME, "matchFields")):
            yield from ((rule, path, requirement) for path, requirement in _iter_list_items(term_path, term, key))
    for path, term in _iter_list_items(_NODE_AFFINITY_PATH, affinity, PREFERRED_AFFINITY_KEY):
        yield preferred_affinity.RULE_NAME, path, term
    for key in ("containers", "initContainers"):
        for container_path, container in _iter_list_items("/spec", spec, key):
            for path, port in _iter_list_items(container_path, container, "ports"):
                if "hostIP" in port:
                    yield host_ports.RULE_NAME, f"{path}/hostIP", port["hostIP"]


def _iter_list_items(parent_path: str, parent: Manifest, key: str) -> Iterator[tuple[str, Manifest]]:
    return ((f"{parent_path}/{key}/{index}", item) for index, item in enumerate(parent.get(key, ())))
