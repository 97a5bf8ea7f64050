"""The types that reports share. Their attribute names are the JSON keys of `-o json`."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct

from webhook.admission.decision import Decision, Finding
from webhook.admission.rules import host_ports
from webhook.api.meta import Manifest
from webhook.formatting import escape_control_characters

# The id of the finding for input that cannot be evaluated. It sets the exit status to 2.
UNREADABLE = "input/unreadable"

Severity = Literal["warning", "error"]
# Receives a description of the current step, the completed count, and the total count if it is known.
ProgressCallback = Callable[[str, int, int | None], None]


class ReportFinding(Struct, frozen=True, omit_defaults=True):
    id: str
    severity: Severity
    message: str
    file: str | None = None
    line: int | None = None
    # Set on a finding that belongs to no `WorkloadResult`.
    namespace: str | None = None
    # Set on a finding about pod changes: one description per change, without workload-specific names.
    values: tuple[str, ...] = ()
    # Set by `doctor`. The other commands append the remediation to `message`.
    remedy: str = ""

    @classmethod
    def from_admission(
        cls, finding: Finding, *, severity: Severity | None = None, namespace: str | None = None
    ) -> "ReportFinding":
        """Convert `finding`, with its remediation at the end of the message. `severity` overrides the finding's."""
        return cls(finding.id, severity or finding.severity, finding.full_message, namespace=namespace)

    @property
    def location(self) -> str:
        return format_location(self.file, self.line) if self.file else ""


class ReportChange(Struct):
    rule: str
    path: str
    value: Any
    because: str


class WorkloadResult(Struct):
    """The admission result for one pod or workload."""

    source: str
    kind: str
    namespace: str
    name: str
    allowed: bool
    pod: Manifest
    changes: list[ReportChange]
    findings: list[ReportFinding]

    @property
    def title(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


class Report(Struct):
    results: list[WorkloadResult] = []
    # Findings about the input or the cluster, rather than about one workload.
    findings: list[ReportFinding] = []
    # Assumptions behind the results.
    notes: list[str] = []

    def add_host_ip_note(self) -> None:
        if any(change.rule == host_ports.RULE_NAME for result in self.results for change in result.changes):
            self.notes.append("The changes show host IPs as if all were free; the server picks one that is.")

    def add_warnings(self, warnings: list[Finding]) -> None:
        self.findings += map(ReportFinding.from_admission, warnings)

    def iter_all_findings(self) -> Iterator[ReportFinding]:
        yield from self.findings
        for result in self.results:
            yield from result.findings


def format_location(file: str, line: int | None) -> str:
    return escape_control_characters(f"{file}:{line}" if line else file)


def build_report_changes(decision: Decision) -> list[ReportChange]:
    return [
        ReportChange(change.reason.rule, change.path, change.value, change.reason.explanation)
        for change in decision.changes
    ]


def compute_exit_status(findings: Iterator[ReportFinding] | list[ReportFinding], *, strict: bool = False) -> int:
    """Return 2 if an input is unreadable, 1 for an error (or a warning, if `strict`), and otherwise 0."""
    return max(
        (2 if finding.id == UNREADABLE else int(strict or finding.severity == "error") for finding in findings),
        default=0,
    )


def ignore_progress(_description: str, _completed: int, _total: int | None) -> None:
    pass
