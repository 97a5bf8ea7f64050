"""Proposes `priority.allowed` lists that allow each class in the namespaces that use it."""

from collections import defaultdict
from collections.abc import Iterable

from webhook.api.priority import SYSTEM_CLASSES, PriorityClasses
from webhook.formatting import format_count, format_list
from webhook.reports.init.yaml_writer import (
    format_commented_line,
    format_flow_sequence,
    format_scalar,
    render_comment,
    render_section,
)
from webhook.reports.live.workloads import LiveWorkload

# With more overridden namespaces than this, the overrides would be unmaintainable, so one list is proposed.
MAX_OVERRIDDEN_NAMESPACES = 200


def collect_class_names(workload: LiveWorkload) -> set[str]:
    """Return the classes of the template and of the running pods, which an older revision or a webhook may have set."""
    return {workload.declared_priority_class, *(replica.priority_class for replica in workload.replicas)} - {""}


def render_priority_section(workloads: list[LiveWorkload], classes: PriorityClasses) -> list[str]:
    """Return the lines of the `priority` section, and of `overrides` if some namespaces use further classes."""
    # By class and namespace, one workload that uses the class.
    usage_by_class: dict[str, dict[str, LiveWorkload]] = defaultdict(dict)
    for workload in workloads:
        for name in collect_class_names(workload) - SYSTEM_CLASSES.keys():
            usage_by_class[name].setdefault(workload.namespace, workload)
    cluster_wide_classes = _select_cluster_wide_classes(
        usage_by_class, classes, len({workload.namespace for workload in workloads})
    )

    def format_entry(name: str) -> str:
        priority_class, example = classes.by_name.get(name), next(iter(usage_by_class[name].values()))
        value = f"value {priority_class.value}" if priority_class else "there is no such class"
        namespace_count = format_count(len(usage_by_class[name]), "namespace")
        usage = f"used in {namespace_count}, as by {example.kind} {example.namespace}/{example.name}"
        return format_commented_line(f"  - {format_scalar(name)}", f"{value}; {usage}")

    empty_list_line = format_commented_line(
        "  allowed: []", "no class is in use" if not usage_by_class else "each class in use has an override below"
    )
    lines = [
        *render_comment(
            "The classes that any pod may name. With mode: enforce, a new workload with another is denied.", 2
        ),
        *(
            render_section("  allowed", list(map(format_entry, cluster_wide_classes)))
            if cluster_wide_classes
            else [empty_list_line]
        ),
    ]
    if unused_classes := sorted(
        classes.by_name.keys() - usage_by_class.keys() - SYSTEM_CLASSES.keys() - {classes.default.metadata.name}
    ):
        lines += render_comment(
            f"Omitted, as no workload here uses them: {format_list(unused_classes, max_items=20)}.", 2
        )
    lines += render_comment(
        "default is unset, since it changes which pods preempt which. See the safe rollout in docs/install.md.", 2
    )
    return [*render_section("priority", lines), *_render_overrides(usage_by_class, cluster_wide_classes)]


def _select_cluster_wide_classes(
    usage_by_class: dict[str, dict[str, LiveWorkload]], classes: PriorityClasses, namespace_count: int
) -> list[str]:
    """Return the classes that more than half of the namespaces use, or whose value is at most the default priority."""

    def is_common(name: str) -> bool:
        priority_class = classes.by_name.get(name)
        return 2 * len(usage_by_class[name]) > namespace_count or (
            priority_class is not None and priority_class.value <= classes.default.value
        )

    overridden_namespaces = {
        namespace for name in usage_by_class if not is_common(name) for namespace in usage_by_class[name]
    }
    return sorted(
        usage_by_class if len(overridden_namespaces) > MAX_OVERRIDDEN_NAMESPACES else filter(is_common, usage_by_class)
    )


def _render_overrides(
    usage_by_class: dict[str, dict[str, LiveWorkload]], cluster_wide_classes: list[str]
) -> Iterable[str]:
    classes_by_namespace: dict[str, list[str]] = defaultdict(list)
    for name in sorted(usage_by_class.keys() - set(cluster_wide_classes)):
        for namespace in usage_by_class[name]:
            classes_by_namespace[namespace].append(name)
    namespaces_by_classes: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for namespace, class_names in sorted(classes_by_namespace.items()):
        namespaces_by_classes[tuple(class_names)].append(namespace)
    if namespaces_by_classes:
        yield from ("", *render_comment("Classes that only some namespaces use are allowed only there."), "overrides:")
    for classes, namespaces in namespaces_by_classes.items():
        examples = (
            f"{workload.kind} {workload.name} uses {name}"
            for name in classes
            for workload in [usage_by_class[name][namespaces[0]]]
        )
        yield f"- namespaces: {format_flow_sequence(namespaces)}"
        yield "  priority:"
        yield format_commented_line(
            f"    allowed: {format_flow_sequence([*cluster_wide_classes, *classes])}",
            f"in {namespaces[0]}, {format_list(examples, max_items=3)}",
        )
