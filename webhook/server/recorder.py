"""Records admission decisions in the metrics and the log."""

from datetime import UTC, datetime
from typing import Any

from webhook.admission.decision import Decision
from webhook.api.pod import Pod
from webhook.api.review import AdmissionRequest
from webhook.server.log import DecisionLine, log_writer
from webhook.server.metrics import OUTCOME_DENIED, ServerMetrics


def record_decision(metrics: ServerMetrics, endpoint: str, request: AdmissionRequest[Any], decision: Decision) -> str:
    """Count `decision` once for each rule involved, write its log line, and return the review's `outcome` label."""
    outcome = "changed" if decision.patch else "observed" if decision.suppressed_changes else "unchanged"
    name = request.name
    if not name and type(request.object) is Pod:
        name = request.object.metadata.generate_name
    line = DecisionLine(
        datetime.now(UTC),
        "info",
        endpoint,
        outcome if decision.allowed else OUTCOME_DENIED,
        request.uid[:64],
        request.kind.kind[:64],
        request.namespace[:64],
        name[:253],
        request.user_info.username[:512],
        request.dry_run,
    )
    counts = metrics.decision_counts
    line.rules = tuple({change.reason.rule: None for change in decision.changes})
    for rule in line.rules:
        counts[rule, "changed"] += 1
    if decision.suppressed_changes:
        suppressed_rules = tuple({change.reason.rule: None for change in decision.suppressed_changes})
        line.rules += suppressed_rules
        for rule in suppressed_rules:
            counts[rule, "observed"] += 1
    if decision.findings:
        line.findings = tuple({finding.id: None for finding in decision.findings})
        for rule, severity in {(finding.id.partition("/")[0], finding.severity) for finding in decision.findings}:
            counts[rule, OUTCOME_DENIED if severity == "error" and not decision.allowed else "warned"] += 1
    if decision.skipped_rules:
        line.skipped = tuple(decision.skipped_rules)
        for rule in line.skipped:
            counts[rule, "skipped"] += 1
    if decision.dropped_topology_keys:
        line.dropped_levels = decision.dropped_topology_keys
        counts["spread", "dropped"] += 1
    log_writer.write_line(line)
    return line.outcome
