"""Terminal output: text wrapping, tables, JSON, YAML and the progress bar. Colour is used only on a TTY.

Text from a file or a cluster must pass through `escape_control_characters`, so that it cannot inject escape sequences.
"""

import os
import shutil
import sys
import textwrap
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import click
import msgspec

from webhook.formatting import escape_control_characters, format_count
from webhook.reports.model import ProgressCallback, ReportFinding

SEVERITY_COLOURS = {"error": "red", "warning": "yellow"}
# Longer lines are hard to read, even in a wider terminal.
_MAX_WIDTH = 120
_PROGRESS_DELAY_SECONDS = 0.5
_PROGRESS_REFRESH_INTERVAL_SECONDS = 0.05


@lru_cache(maxsize=1)
def get_output_width() -> int:
    """Return the terminal's width in columns, clamped to between 40 and `_MAX_WIDTH`."""
    return max(40, min(shutil.get_terminal_size().columns, _MAX_WIDTH))


def style_text(text: str, **style: Any) -> str:
    """Escape the control characters in `text` and apply `style`, the keyword arguments of `click.style`."""
    return click.style(escape_control_characters(text), **style)


@lru_cache(maxsize=4096)
def wrap_text(text: str, max_width: int) -> list[str]:
    """Escape `text` and wrap it at `max_width`. Words are never split, so names can be searched for and copied."""
    return textwrap.wrap(
        escape_control_characters(text), max_width, break_long_words=False, break_on_hyphens=False
    ) or [""]


def render_paragraph(text: str, indent: int = 0, **style: Any) -> list[str]:
    """Escape `text` and wrap it at the output width, with `indent` spaces and `style` applied to every line."""
    return [
        " " * indent + (click.style(line, **style) if style else line)
        for line in wrap_text(text, get_output_width() - indent)
    ]


def wrap_segments(prefix: str, segments: Iterable[str], indent: int = 2) -> list[str]:
    """Append the non-empty `segments` to `prefix`, wrapping between segments onto lines indented by `indent`.

    The arguments may be styled, so the caller must escape them.
    """
    lines = [prefix]
    for segment in filter(None, segments):
        if fits_output_width(extended_line := f"{lines[-1]}  {segment}"):
            lines[-1] = extended_line
        else:
            lines.append(" " * indent + segment)
    return lines


def fits_output_width(line: str) -> bool:
    return len(click.unstyle(line)) <= get_output_width()


def format_table(
    rows: Iterable[Sequence[str]], *, separator: str = "  ", right_aligned_columns: Container[int] = ()
) -> list[str]:
    """Return one line per row, with cells escaped and padded to their column's width, and no trailing whitespace.

    Cells must be unstyled, and all rows must have the same length. `right_aligned_columns` holds column indexes.
    For example, `[("cpu", "1"), ("memory", "64")]` with column 1 right-aligned gives `["cpu      1", "memory  64"]`.
    """
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]

    def pad_cell(index: int, cell: str) -> str:
        return cell.rjust(widths[index]) if index in right_aligned_columns else cell.ljust(widths[index])

    return [separator.join(pad_cell(index, cell) for index, cell in enumerate(row)).rstrip() for row in escaped_rows]


def render_finding(finding: ReportFinding, indent: int = 2) -> list[str]:
    location = finding.location or (f"namespace {finding.namespace}" if finding.namespace else "")
    label = style_text(f"{finding.severity} {finding.id}", fg=SEVERITY_COLOURS[finding.severity], bold=True)
    return [
        *wrap_segments(" " * indent + label, [escape_control_characters(location)], indent + 2),
        *render_paragraph(finding.message, indent + 2),
    ]


def format_severity_counts(findings: Iterable[ReportFinding]) -> str:
    """Return the number of `findings` by severity, such as "1 error, 2 warnings"."""
    severities: list[str] = [finding.severity for finding in findings]
    return ", ".join(format_count(severities.count(severity), severity) for severity in SEVERITY_COLOURS)


def print_blocks(blocks: Iterable[list[str]]) -> None:
    """Print the non-empty `blocks` of lines, separated by blank lines."""
    text = "\n\n".join("\n".join(block) for block in blocks if block)
    # The heat map's block characters must not raise UnicodeEncodeError when the locale is not UTF-8.
    text = text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)
    click.echo(text, color=False if os.environ.get("NO_COLOR") else None)


def print_json(data: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(data)))


def print_yaml(documents: Iterable[object]) -> None:
    from webhook.documents.serializer import dump_yaml

    click.echo(dump_yaml(map(msgspec.to_builtins, documents)).encode(), nl=False)


def print_report(report: object, output_format: str) -> None:
    """Print `report` as one YAML document if `output_format` is "yaml", and otherwise as JSON."""
    if output_format == "yaml":
        print_yaml([report])
    else:
        print_json(report)


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a transient progress bar on stderr, if it is a TTY, after a short delay."""
    next_refresh_time = time.monotonic() + _PROGRESS_DELAY_SECONDS if sys.stderr.isatty() else float("inf")
    progress_bar: Any = None
    task_ids: dict[str, Any] = {}

    def update_progress(description: str, completed: int, total: int | None) -> None:
        nonlocal progress_bar, next_refresh_time
        if time.monotonic() < next_refresh_time:
            return
        next_refresh_time = time.monotonic() + _PROGRESS_REFRESH_INTERVAL_SECONDS
        if progress_bar is None:
            from rich import console, progress

            columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()
            progress_bar = exit_stack.enter_context(
                progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
            )
        if description not in task_ids:
            for task_id in task_ids.values():
                progress_bar.update(task_id, visible=False)
            task_ids[description] = progress_bar.add_task(description, total=total)
        progress_bar.update(task_ids[description], completed=completed)

    with ExitStack() as exit_stack:
        yield update_progress
