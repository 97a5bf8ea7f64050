"""Converts findings to SARIF 2.1.0, which code hosts display as annotations on a pull request."""

import os
import re
from bisect import bisect_right
from pathlib import Path
from urllib.parse import quote

from webhook.api.meta import Manifest
from webhook.documents.files import get_source_name
from webhook.reports.files.inputs import ManifestInputs
from webhook.reports.model import Report, ReportFinding


def build_sarif_log(report: Report, inputs: ManifestInputs) -> Manifest:
    """Return a SARIF log with one result per finding in `report`. `inputs` is used to resolve file locations."""
    findings_by_title = [("", report.findings), *((f"{result.title}: ", result.findings) for result in report.results)]
    results = [
        _build_sarif_result(finding, title, inputs) for title, findings in findings_by_title for finding in findings
    ]
    rules = [{"id": rule_id} for rule_id in sorted({result["ruleId"] for result in results})]
    notifications = [{"level": "note", "message": _build_sarif_message(note)} for note in report.notes]
    run = {
        "tool": {"driver": {"name": "podwright", "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _build_sarif_result(finding: ReportFinding, title: str, inputs: ManifestInputs) -> Manifest:
    path, line = _resolve_location(finding, inputs)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    return {
        "ruleId": finding.id,
        "level": finding.severity,
        "message": _build_sarif_message(title + finding.message),
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}}],
    }


def _resolve_location(finding: ReportFinding, inputs: ManifestInputs) -> tuple[Path, int]:
    """Return a path and line number for every finding: GitHub rejects the whole upload if a result has no location."""
    if finding.file is None:  # A finding about the cluster.
        return Path(next((path for path in inputs.files if path != "-"), "stdin")), 1
    line = finding.line or 1
    if finding.file != get_source_name("-"):
        return Path(finding.file), line
    index = bisect_right(inputs.stdin_template_sources, line, key=lambda source: source[0])
    if index and (template := inputs.stdin_template_sources[index - 1][1]):
        return _resolve_template_path(template), 1  # Line numbers of rendered output do not apply to the template.
    return Path("stdin"), line


def _resolve_template_path(source: str) -> Path:
    """Convert Helm's `# Source:` path, which starts with the chart name, to one relative to the working directory."""
    _, _, chart_relative_path = source.partition("/")
    candidates = (source, chart_relative_path, f"charts/{source}")
    return Path(next(filter(os.path.isfile, candidates), source))


def _build_sarif_message(text: str) -> Manifest:
    """Return a SARIF message, escaping brackets (link syntax) and braces (placeholder syntax) in `text`."""
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}
