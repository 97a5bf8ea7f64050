"""Sets a pod's default priority class, and validates its final class.

Mutates: spec.priorityClassName, spec.priority, spec.preemptionPolicy.
"""

from functools import lru_cache

from webhook.admission.context import AdmissionContext
from webhook.admission.decision import DeniedBy, Reason
from webhook.api.meta import ObjectRef
from webhook.api.pod import PodSpec
from webhook.api.priority import NO_PRIORITY_CLASS, SYSTEM_CLASSES, PriorityClass
from webhook.formatting import format_list, quote_text
from webhook.policy.resolver import NamespacePolicy

# For a class that the client did not set, as when EKS Fargate marks its pods critical.
OPERATOR_REMEDIATION = (
    "another mutating webhook set it, not the pod's author, "
    "so the operator must allow the class or add the namespace to exemptNamespaces"
)
_CLASS_NAME_PATH = "/spec/priorityClassName"
# A missing class may not be in the cache yet. One list request refreshes all classes.
_ALL_CLASSES_REF = ObjectRef("PriorityClass")


def mutate(context: AdmissionContext) -> None:
    spec, policy, classes = context.pod.spec, context.policy, context.snapshot.priority_classes
    name = spec.priority_class_name
    # Gang-scheduled pods must have the priority of their PodGroup, which is not in the snapshot.
    default_class = None if spec.has_scheduling_group() else policy.default_class
    if classes is None:
        if default_class and not context.managed_fields.has_priority_class_name():
            context.skip_rule("priority")
        return
    # The class that the Priority plugin resolves for this pod.
    resolved_class = classes.by_name.get(name) if name else classes.default
    if resolved_class is None:
        return
    if default_class and not _has_explicit_class(context, resolved_class):
        if _list_mismatched_fields(spec, resolved_class) and context.managed_fields.has_priority_fields():
            return  # Overwriting the fields would hide a mismatch that the plugin denies.
        if _apply_namespace_default(context, default_class, classes.by_name.get(default_class)):
            return
    is_name_missing = not name and resolved_class is not NO_PRIORITY_CLASS
    is_incomplete = is_name_missing or spec.priority is None or spec.preemption_policy is None
    if is_incomplete and not _list_mismatched_fields(spec, resolved_class):
        context.patch_builder.set_priority(resolved_class, _build_plugin_reason(resolved_class, is_explicit=bool(name)))


def validate(context: AdmissionContext) -> None:
    spec, classes = context.pod.spec, context.snapshot.priority_classes
    name = spec.priority_class_name
    # If the classes are unavailable, a name that the client did not set may be the globalDefault, which is allowed.
    if (
        name
        and context.policy.allowed_classes is not None
        and (classes or context.managed_fields.has_priority_class_name())
    ):
        allowed_names = list_allowed_classes(context.policy, classes.default if classes else NO_PRIORITY_CLASS)
        if name not in allowed_names and name not in context.policy.pod_override_classes:
            managed_fields = context.managed_fields
            is_set_by_client = managed_fields.has_priority_class_name() or not managed_fields.has_entries()
            problem = format_not_allowed_message(
                quote_text(name), quote_text(context.request.namespace), context.policy
            )
            remediation = format_author_remediation(allowed_names) if is_set_by_client else OPERATOR_REMEDIATION
            message = f"{problem}; {remediation}"
            context.add_finding("priority/not-allowed", DeniedBy.CONFIG, message, _CLASS_NAME_PATH)
    if classes is None:
        return
    expected = classes.by_name.get(name) if name else classes.default
    if expected is None:
        _report_unknown_class(context, name)
        return
    fields = _list_mismatched_fields(spec, expected)
    # Ignore a mismatch with a globalDefault that was created after the plugin set the pod's values.
    if fields and (
        name or _list_mismatched_fields(spec, NO_PRIORITY_CLASS) or context.managed_fields.has_priority_fields()
    ):
        _report_mismatched_fields(context, expected, fields)


def list_allowed_classes(policy: NamespacePolicy, global_default: PriorityClass) -> list[str]:
    """Return the class names that an allow-list admits, without `policy.pod_override_classes`.

    Those are allowed too, but are meant for pods with certain labels, so no message recommends them.
    """
    system_names = SYSTEM_CLASSES if policy.infrastructure else ()
    names = (
        *(policy.allowed_classes or ()),
        policy.namespace_default_class,
        global_default.metadata.name,
        *system_names,
    )
    return [name for name in dict.fromkeys(names) if name]


def format_not_allowed_message(class_name: str, namespace: str, policy: NamespacePolicy) -> str:
    return (
        f"priority class {class_name} is not in {policy.get_config_path('priority.allowed')} for namespace {namespace}"
    )


def format_author_remediation(allowed_names: list[str]) -> str:
    return f"use {format_list(allowed_names)} or no class" if allowed_names else "name no class"


def _has_explicit_class(context: AdmissionContext, resolved_class: PriorityClass) -> bool:
    """Return True if the pod names a class, other than a globalDefault that the plugin set before the webhook ran."""
    if not context.pod.spec.priority_class_name:
        return False
    return not resolved_class.global_default or context.managed_fields.has_priority_class_name()


def _apply_namespace_default(context: AdmissionContext, class_name: str, default_class: PriorityClass | None) -> bool:
    """Apply `default_class` and return True. If it is None, warn that `class_name` does not exist and return False."""
    spec, setting = context.pod.spec, context.policy.get_config_path("priority.default")
    if default_class is None:
        context.decision.missing_refs.add(_ALL_CLASSES_REF)
        if context.snapshot.partial:
            cause = "that PriorityClass is not among the inputs; make sure that the cluster has it"
        else:
            cause = "there is no such PriorityClass; create it or change the setting"
        context.add_finding(
            "priority/default-missing", DeniedBy.NONE, f"{setting} is {quote_text(class_name)}, but {cause}"
        )
        return False
    if (spec.priority_class_name, spec.priority, spec.preemption_policy) != (
        class_name,
        default_class.value,
        default_class.preemption_policy,
    ):
        context.patch_builder.set_priority(default_class, _build_default_reason(setting, class_name))
    return True


@lru_cache(maxsize=1024)
def _build_default_reason(setting: str, class_name: str) -> Reason:
    return Reason("priority", setting, f'the pod names no class, and {setting} is "{class_name}"')


def _build_plugin_reason(priority_class: PriorityClass, *, is_explicit: bool) -> Reason:
    if priority_class is NO_PRIORITY_CLASS:
        return Reason("priority", "no class", "the pod names no class, and the cluster has no globalDefault")
    name = quote_text(priority_class.metadata.name)
    explanation = f"the pod names PriorityClass {name}" if is_explicit else f"PriorityClass {name} is the globalDefault"
    return Reason("priority", f"PriorityClass/{priority_class.metadata.name}", explanation)


def _list_mismatched_fields(spec: PodSpec, expected: PriorityClass) -> list[tuple[str, object, object]]:
    """Return (field, actual value, expected value) for each field of `spec` that differs from the class."""
    fields: list[tuple[str, object, object]] = []
    if spec.priority is not None and spec.priority != expected.value:
        fields.append(("priority", spec.priority, expected.value))
    if spec.preemption_policy is not None and spec.preemption_policy != expected.preemption_policy:
        fields.append(("preemptionPolicy", quote_text(spec.preemption_policy), expected.preemption_policy))
    return fields


def _report_unknown_class(context: AdmissionContext, class_name: str) -> None:
    if context.snapshot.partial:
        message = f"PriorityClass {quote_text(class_name)} is not among the inputs; make sure that the cluster has it"
        context.add_finding("priority/unknown-class", DeniedBy.NONE, message, _CLASS_NAME_PATH)
        return
    context.decision.missing_refs.add(_ALL_CLASSES_REF)
    message = f"there is no PriorityClass {quote_text(class_name)}; create it, or name one that exists"
    context.add_finding("priority/unknown-class", DeniedBy.PLUGIN, message, _CLASS_NAME_PATH)


def _report_mismatched_fields(
    context: AdmissionContext, expected: PriorityClass, fields: list[tuple[str, object, object]]
) -> None:
    source = (
        "a pod without a class"
        if expected is NO_PRIORITY_CLASS
        else f"PriorityClass {quote_text(expected.metadata.name)}"
    )
    for field, actual_value, expected_value in fields:
        message = (
            f"spec.{field} is {actual_value}, but {source} has {expected_value}; "
            "remove the field and name a matching class"
        )
        context.add_finding("priority/mismatch", DeniedBy.PLUGIN, message, f"/spec/{field}")
