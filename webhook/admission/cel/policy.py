"""The config's restrictions in CEL, for the ValidatingAdmissionPolicy that enforces them while the webhook is down.

This duplicates the validation in the priority and dedicated rules. The same test cases run against both.
"""

from dataclasses import dataclass, replace

from webhook.admission.cel.expressions import (
    MAX_EXPRESSION_LENGTH,
    CelVariables,
    build_namespace_conditions,
    format_literal,
    wrap_variables_in_dyn,
)
from webhook.admission.rules import dedicated, priority
from webhook.api.pod import parse_taint_integer
from webhook.api.priority import PriorityClasses
from webhook.policy.config import Override, SelectorExpression
from webhook.policy.hosts import DedicatedPool
from webhook.policy.resolver import NamespacePolicy, PolicyResolver

# etcd stores objects of up to 1.5 MiB. The remainder is reserved for the names of the cluster's PriorityClasses.
MAX_POLICY_LENGTH = 1_200_000
# Marks where the API server inserts a value into a message. No name can contain this character.
_MESSAGE_PLACEHOLDER = "\0"
_RELEVANT_REQUEST_CONDITION = (
    "oldObject == null || request.kind.kind != 'Pod'"
    " || dyn(object).spec.?tolerations.orValue([]) != dyn(oldObject).spec.?tolerations.orValue([])"
)

CelValidation = dict[str, str]


@dataclass(frozen=True)
class PolicyExpressions:
    match_conditions: dict[str, str]
    variables: dict[str, str]
    validations: list[CelValidation]
    # If True, the policy must also match DaemonSets and updates.
    validates_pools: bool


def build_policy_expressions(resolver: PolicyResolver, priority_classes: PriorityClasses) -> PolicyExpressions | None:
    """Return the policy's expressions, or None if the config restricts nothing."""
    enforceable_policies = resolver.list_enforceable_policies()
    restricts_classes = any(policy.allowed_classes is not None for policy in enforceable_policies)
    pools = resolver.hosts.pools if enforceable_policies else []
    if not restricts_classes and not pools:
        return None
    exempt_conditions = build_namespace_conditions(resolver.exempt_patterns)
    conditions = {f"not-exempt-{index}": f"!{condition}" for index, condition in enumerate(exempt_conditions)}
    variables, validations = CelVariables(), []
    _define_namespace_variables(variables, resolver)
    if restricts_classes:
        _define_class_variables(variables, resolver, priority_classes)
        validations.append(_build_class_validation())
    if pools:
        conditions["not-an-unrelated-update"] = _RELEVANT_REQUEST_CONDITION
        _define_pod_variables(variables)
        validations += [_build_pool_validation(variables, pool) for pool in pools]
    return PolicyExpressions(conditions, variables.expressions, validations, bool(pools))


def find_size_limit_error(resolver: PolicyResolver) -> str | None:
    """Return an error message if the config's policy would exceed the API server's size limits, or None."""
    expressions = build_policy_expressions(resolver, PriorityClasses())
    if expressions is None:
        return None
    validations = (text for validation in expressions.validations for text in validation.values())
    lengths = list(map(len, (*expressions.match_conditions.values(), *expressions.variables.values(), *validations)))
    if sum(lengths) > MAX_POLICY_LENGTH:
        return (
            f"its ValidatingAdmissionPolicy would have {sum(lengths):,} characters, "
            f"and the maximum is {MAX_POLICY_LENGTH:,}; "
            "shorten the lists of namespaces, labels and classes, as with a pattern such as team-*"
        )
    if max(lengths) > MAX_EXPRESSION_LENGTH:
        return (
            f"one expression of its ValidatingAdmissionPolicy would have {max(lengths):,} characters, "
            f"and the maximum is {MAX_EXPRESSION_LENGTH:,}; shorten the longest namespaceSelector or requirePodLabels"
        )
    return None


def _define_namespace_variables(variables: CelVariables, resolver: PolicyResolver) -> None:
    """Define the CEL equivalent of `PolicyResolver.get_policy`.

    `policyMatches` has one element for each override, then one for the cluster-wide policy, which always matches.
    An override with a `podSelector` sets neither a mode nor a restriction, so its element is false.
    """
    config, policies = resolver.config, [*resolver.override_policies, resolver.cluster_policy]
    observe_indexes = [index for index, policy in enumerate(policies) if policy.observe]
    variables.define("isPodCreate", "request.kind.kind == 'Pod' && oldObject == null")
    override_matches = [
        "false" if override.pod_selector else _build_override_match(variables, override)
        for override in config.overrides
    ]
    variables.define("policyMatches", variables.build_list([*override_matches, "true"]))
    variables.define("isObserveMode", f"variables.policyMatches.indexOf(true) in {observe_indexes}")
    variables.define("isInfrastructure", variables.build_namespace_match(config.infrastructure_namespaces))


def _build_override_match(variables: CelVariables, override: Override) -> str:
    conditions = [variables.build_namespace_match(override.namespaces)] if override.namespaces else []
    if selector := override.namespace_selector:
        conditions += [_build_label_match(variables, expression) for expression in selector.list_expressions()]
    return " && ".join(conditions) or "true"


def _build_label_match(variables: CelVariables, expression: SelectorExpression) -> str:
    label = f"namespaceObject.metadata.?labels[?{format_literal(expression.key)}]"
    # No label can have the value `*`.
    condition = f"{label}.hasValue()"
    if expression.values:
        condition = f"{label}.orValue('*') in {variables.build_string_list(expression.values)}"
    return f"({condition})" if expression.operator in ("In", "Exists") else f"!({condition})"


def _define_class_variables(
    variables: CelVariables, resolver: PolicyResolver, priority_classes: PriorityClasses
) -> None:
    """Define lookup tables with two rows per policy: for non-infrastructure and for infrastructure namespaces."""
    overrides = resolver.config.overrides
    policies = [*resolver.override_policies, resolver.cluster_policy]
    rows = [replace(policy, infrastructure=flag) for policy in policies for flag in (False, True)]
    policy_indexes = [*(index for index, override in enumerate(overrides) if not override.is_mode_only), len(overrides)]
    variables.define(
        "rowIndex",
        f"2 * {policy_indexes}.filter(index, variables.policyMatches[index])[0] + (variables.isInfrastructure ? 1 : 0)",
    )

    def define_table(name: str, cells: list[tuple[str, ...]]) -> None:
        variables.define(name, variables.build_lookup(cells, "variables.rowIndex", variables.build_string_list))

    def list_implied_classes(policy: NamespacePolicy) -> tuple[str, ...]:
        return tuple(priority.list_allowed_classes(replace(policy, allowed_classes=()), priority_classes.default))

    def build_message_parts(policy: NamespacePolicy) -> tuple[str, ...]:
        placeholder = f'"{_MESSAGE_PLACEHOLDER}"'
        message = priority.format_not_allowed_message(placeholder, placeholder, policy)
        allowed_names = priority.list_allowed_classes(policy, priority_classes.default)
        return *message.split(_MESSAGE_PLACEHOLDER), priority.format_author_remediation(allowed_names)

    # The empty class name is in every allow-list, so an empty list can mean that all classes are allowed.
    define_table("allowedClasses", [() if row.allowed_classes is None else ("", *row.allowed_classes) for row in rows])
    define_table("impliedClasses", [list_implied_classes(row) for row in rows])
    define_table("messageParts", [build_message_parts(row) for row in rows])
    # The default class of each override with a `podSelector` that covers the namespace.
    variables.define(
        "podOverrideClasses",
        variables.build_list(
            f"{_build_override_match(variables, override)} ? {format_literal(override.priority.default)} : ''"
            for override in overrides
            if override.pod_selector and override.priority.default
        ),
    )
    variables.define("className", "dyn(object).spec.?priorityClassName.orValue('')")
    variables.define("knownClasses", variables.build_string_list(sorted(priority_classes.by_name)))
    variables.define(
        "isClassSetByClient",
        "!has(object.metadata.managedFields) || dyn(object.metadata).managedFields.exists(entry,"
        " entry.?fieldsV1[?'f:spec'][?'f:priorityClassName'].hasValue())",
    )


def _build_class_validation() -> CelValidation:
    return {
        # The last clause admits a globalDefault class that was created after this policy was generated.
        "expression": wrap_variables_in_dyn(
            "!variables.isPodCreate || variables.isObserveMode || size(variables.allowedClasses) == 0"
            " || variables.className in variables.allowedClasses || variables.className in variables.impliedClasses"
            " || variables.className in variables.podOverrideClasses"
            " || !(variables.className in variables.knownClasses || variables.isClassSetByClient)"
        ),
        "messageExpression": wrap_variables_in_dyn(
            "'priority/not-allowed: ' + variables.messageParts[0] + variables.className + variables.messageParts[1]"
            " + request.namespace + variables.messageParts[2] + '; ' + (variables.isClassSetByClient"
            f" ? variables.messageParts[3] : {format_literal(priority.OPERATOR_REMEDIATION)})"
        ),
    }


def _define_pod_variables(variables: CelVariables) -> None:
    variables.define(
        "isExemptFromPools",
        "variables.isObserveMode || variables.isInfrastructure || variables.isPodCreate"
        f" && request.userInfo.username in {format_literal(dedicated.DAEMON_SET_CONTROLLER_USERS)}"
        " && dyn(object).metadata.?ownerReferences.orValue([])"
        ".exists(owner, owner.kind == 'DaemonSet' && owner.?controller.orValue(false))",
    )
    # The new pod or pod template, followed on an update by the old one.
    variables.define(
        "podVersions",
        "(oldObject == null ? [dyn(object)] : [dyn(object), dyn(oldObject)])"
        ".map(version, request.kind.kind == 'Pod' ? version : version.spec.template)",
    )
    # On a pod update, nodeName may have been set by the scheduler.
    variables.define("isNodeNameSetByClient", "variables.isPodCreate || request.kind.kind != 'Pod'")


def _build_pool_validation(variables: CelVariables, pool: DedicatedPool) -> CelValidation:
    """Build the CEL equivalent of `dedicated.can_run_on_pool`, which denies pods that are not authorized for `pool`."""
    entry = pool.entry
    key, value = format_literal(entry.label), format_literal(entry.value)
    authorization_conditions = [variables.build_namespace_match(entry.namespaces)] if entry.namespaces else []
    authorization_conditions += [
        f"pod.?metadata.?labels[?{format_literal(label_key)}] == optional.of({format_literal(label_value)})"
        for label_key, label_value in entry.require_pod_labels.items()
    ]
    tolerates_value = f"t.?operator.orValue('') == 'Exists' || t.?value.orValue('') == {value}"
    if (taint_integer := parse_taint_integer(entry.value)) is not None:
        # The API server has already validated that the value of a Gt or Lt toleration is an integer.
        tolerates_value = (
            f"t.?operator.orValue('') == 'Gt' ? {taint_integer} > int(t.value)"
            f" : t.?operator.orValue('') == 'Lt' ? {taint_integer} < int(t.value) : {tolerates_value}"
        )
    bypasses_taint = (
        "variables.isNodeNameSetByClient && pod.spec.?nodeName.orValue('') != ''"
        " || pod.spec.?tolerations.orValue([]).exists(t, t.?effect.orValue('') in ['', 'NoSchedule']"
        f" && t.?key.orValue('') in ['', {key}]"
        f" && ({tolerates_value}))"
    )
    required_affinity = "pod.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution"
    excludes_pool = (
        f"pod.spec.?nodeSelector[?{key}].orValue({value}) != {value} || {required_affinity}.hasValue()"
        f" && {required_affinity}.?nodeSelectorTerms.orValue([]).all(term,"
        " size(term.?matchExpressions.orValue([])) + size(term.?matchFields.orValue([])) == 0"
        f" || term.?matchExpressions.orValue([]).exists(e, e.key == {key} && (e.operator == 'DoesNotExist'"
        f" || e.operator in ['In', 'NotIn'] && ({value} in e.values) == (e.operator == 'NotIn'))))"
    )
    is_violation = f"!({' && '.join(authorization_conditions)}) && ({bypasses_taint}) && !({excludes_pool})"
    return {
        # Only a new violation is denied. An update is allowed if the old object was already in violation.
        "expression": wrap_variables_in_dyn(
            "variables.isExemptFromPools"
            f" || !(variables.podVersions.map(pod, {is_violation}) in [[true], [true, false]])"
        ),
        "message": f"{dedicated.UNAUTHORIZED_ID}: {dedicated.format_unauthorized_message(pool)}",
    }
