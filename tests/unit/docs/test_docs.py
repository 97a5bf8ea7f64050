"""The README and the docs match the implementation, and their links resolve."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.admission import NAMESPACE
from webhook.admission import pods
from webhook.admission.prediction import predict_admission
from webhook.admission.snapshot import Snapshot
from webhook.controllers import base
from webhook.documents.config import parse_config
from webhook.policy.config import Config
from webhook.policy.resolver import PolicyResolver
from webhook.sandbox import builders

REPOSITORY_ROOT = Path(__file__).parents[3]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
README = REPOSITORY_ROOT / "README.md"
ARCHITECTURE_PAGE = DOCS_DIRECTORY / "architecture.md"
PAGES = [
    README,
    REPOSITORY_ROOT / "CHANGELOG.md",
    REPOSITORY_ROOT / "certs" / "README.md",
    *sorted(DOCS_DIRECTORY.rglob("*.md")),
]


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def find_links(page):
    """Return the (target path, anchor) of each relative link in `page`. The anchor is empty if the link has none."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in links]


def find_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def find_source_finding_ids(*packages):
    paths = [path for package in packages for path in (REPOSITORY_ROOT / "webhook" / package).rglob("*.py")]
    return set(re.findall(r'"([a-z-]+/[a-z-]+)"', "".join(path.read_text() for path in paths)))


def find_documented_finding_ids(page_name):
    return set(re.findall(r"(?m)^\| `([a-z-]+/[a-z-]+)` \|", (DOCS_DIRECTORY / page_name).read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_links_resolve(page):
    links = find_links(page)
    assert [target for target, _ in links if not target.exists()] == []
    assert [(target.name, anchor) for target, anchor in links if anchor and anchor not in find_anchors(target)] == []


def test_readme_links_to_every_page():
    pages = [*DOCS_DIRECTORY.glob("*.md"), DOCS_DIRECTORY / "commands" / "README.md"]
    link_targets = {target for target, _ in find_links(README)}
    assert [page for page in pages if page.resolve() not in link_targets] == []


def test_command_index_links_to_every_command_page():
    index_page = DOCS_DIRECTORY / "commands" / "README.md"
    link_targets = {target for target, _ in find_links(index_page)}
    assert [page for page in index_page.parent.glob("*.md") if page.resolve() not in link_targets] == []


@pytest.mark.parametrize(
    ("term", "page_name"),
    [
        ("rebalance", "upkeep.md"),
        ("timeout", "operations.md"),
        ("leader election", "operations.md"),
        ("failurePolicy", "operations.md"),
        ("RBAC", "security.md"),
        ("backoff", "moves.md"),
        ("topologySpreadConstraints", "rules.md"),
        ("PodDisruptionBudget", "moves.md"),
        ("HorizontalPodAutoscaler", "moves.md"),
        ("Argo CD", "install.md"),
        ("PriorityClass", "rules.md"),
        ("LimitRange", "rules.md"),
        ("ValidatingAdmissionPolicy", "rules.md"),
    ],
)
def test_standard_term_occurs_on_expected_page(term, page_name):
    assert term.lower() in (DOCS_DIRECTORY / page_name).read_text().lower()


@pytest.mark.parametrize("page_name", ["config.md", "hosts.md", "upkeep.md"])
def test_example_config_is_valid(page_name):
    [config_text] = find_code_blocks(DOCS_DIRECTORY / page_name, "yaml")
    assert parse_config(config_text) != Config()


def test_every_config_key_is_documented():
    schema = Config.model_json_schema()
    text = (DOCS_DIRECTORY / "config.md").read_text() + (DOCS_DIRECTORY / "hosts.md").read_text()
    documented_keys = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    sections = [schema, *(section for name, section in schema["$defs"].items() if name != "SelectorExpression")]
    assert {key for section in sections for key in section["properties"]} - documented_keys == set()


def test_documented_finding_ids_match_source():
    admission_ids = find_source_finding_ids("admission", "server") - {"application/json"}
    assert find_documented_finding_ids("messages.md") == admission_ids
    assert find_documented_finding_ids("commands/doctor.md") == find_source_finding_ids("reports/doctor")


@pytest.mark.parametrize("page", [README, DOCS_DIRECTORY / "config.md"], ids=lambda page: page.name)
def test_console_block_matches_command_output(page, tmp_path):
    for example in (DOCS_DIRECTORY / "examples").iterdir():
        (tmp_path / example.name).symlink_to(example)
    [console_block] = find_code_blocks(page, "console")
    commands = re.findall(r"(?m)^\$ (.*)\n", console_block)
    script = "\n".join([f'podwright() {{ COLUMNS=80 {shlex.quote(sys.executable)} -m webhook "$@"; }}', *commands])
    result = subprocess.run(
        ["sh", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.stdout == re.sub(r"(?m)^\$ .*\n", "", console_block)


def test_architecture_source_paths_exist():
    paths = re.findall(r"`([\w/]+\.py)`", ARCHITECTURE_PAGE.read_text())
    assert len(paths) > 10
    base_directories = (REPOSITORY_ROOT, REPOSITORY_ROOT / "webhook")
    assert [path for path in paths if not any((directory / path).exists() for directory in base_directories)] == []


def test_architecture_example_rule_mutates_and_warns(monkeypatch):
    [code], module_globals = find_code_blocks(ARCHITECTURE_PAGE, "python"), {}
    exec(code, module_globals)
    rule = SimpleNamespace(**module_globals)
    monkeypatch.setattr(pods, "MUTATORS", (rule.mutate, *pods.MUTATORS))
    monkeypatch.setattr(pods, "VALIDATORS", (*pods.VALIDATORS, rule.validate))
    pod = builders.build_pod("train", NAMESPACE, builders.build_container(limits={rule.GPU: "8"}))
    pod, decision = predict_admission(pod, Snapshot(), PolicyResolver(Config()))
    assert [finding.id for finding in decision.findings] == ["gpu/many"]
    assert pod["spec"]["tolerations"] == [{"key": rule.GPU, "operator": "Exists", "effect": "NoSchedule"}]
    assert pod["metadata"]["annotations"]["podwright.dev/applied"] == f"gpu: {rule.GPU}"


def test_architecture_example_controller_overrides_only_base_class_members():
    [code], module_globals = find_code_blocks(ARCHITECTURE_PAGE, "py"), dict(vars(base))
    exec(code, module_globals)
    controller_type = module_globals["DefaultLimitRangeController"]
    member_names = {name for name in vars(controller_type) if not name.startswith("_")}
    assert member_names <= {*vars(base.Controller), *base.Controller.__annotations__}
    assert not controller_type.__abstractmethods__
