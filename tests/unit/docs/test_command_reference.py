"""The pages in docs/commands match the commands' output, options and finding ids."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.reports import run_cli

REPOSITORY_ROOT = Path(__file__).parents[3]
COMMANDS_DIRECTORY = REPOSITORY_ROOT / "docs" / "commands"
SHARED_PAGE_TEXT = (COMMANDS_DIRECTORY / "README.md").read_text()
ALL_PAGES_TEXT = "".join(page.read_text() for page in sorted(COMMANDS_DIRECTORY.glob("*.md")))
OFFLINE_EXAMPLES = re.findall(r"```console\n\$ podwright ((?:check|limits|static) .*)\n((?s:.*?))```", ALL_PAGES_TEXT)


@pytest.mark.parametrize(
    ("command", "expected_output"), OFFLINE_EXAMPLES, ids=[command for command, _ in OFFLINE_EXAMPLES]
)
def test_offline_example_matches_command_output(command, expected_output, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT / "docs" / "examples")
    assert run_cli(*shlex.split(command)).stdout == expected_output


def test_every_offline_command_has_example():
    assert {command.split()[0] for command, _ in OFFLINE_EXAMPLES} == {"check", "limits", "static"}


@pytest.mark.parametrize(
    "command", ["init", "check", "limits", "static", "audit", "topology", "explain", "doctor", "manifests"]
)
def test_every_option_is_documented_on_command_page_or_shared_page(command):
    text = (COMMANDS_DIRECTORY / f"{command}.md").read_text() + SHARED_PAGE_TEXT
    options = re.findall(r"(?m)^  (?:(-\w), )?(--[\w-]+)", run_cli(command, "--help").stdout)
    undocumented_options = [
        long_option
        for short_option, long_option in options
        if not re.search(f"[ `[]({short_option or long_option}|{long_option})\\b", text)
    ]
    assert undocumented_options == ["--help"]


def test_shared_page_lists_command_finding_ids():
    reports_directory = REPOSITORY_ROOT / "webhook" / "reports"
    source = "".join(path.read_text() for path in reports_directory.rglob("*.py") if "doctor" not in path.parts)
    source_ids = set(
        re.findall(r'"((?:availability|budget|input|static|audit|topology|cluster|config|spread)/[a-z-]+)"', source)
    )
    assert set(re.findall(r"(?m)^\| `([a-z]+/[a-z-]+)` \|", SHARED_PAGE_TEXT)) == source_ids
