"""`podwright check` on realistic repositories, with overlays, charts, test fixtures and hidden directories."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.reports import get_finding_ids, join_finding_messages, normalize_whitespace, run_cli, run_json_report
from webhook.documents.serializer import dump_yaml
from webhook.output.sarif import build_sarif_log
from webhook.reports.files.inputs import ManifestInputs
from webhook.reports.model import Report, ReportFinding
from webhook.sandbox import builders
from webhook.sandbox.builders import build_container

ROOT = Path(__file__).parents[3]
(PRE_COMMIT_HOOK,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
DEPLOYMENT = builders.build_workload("Deployment", "web", "shop")
UNKNOWN_CLASS_DEPLOYMENT = builders.build_workload("Deployment", "web", "shop", priorityClassName="gold")
PATCH_FILES = [
    f"kustomize/{name}.yaml" for name in ("replicas/args", "replicas/pool", "replicas/replicas", "too-large/size")
]


@pytest.fixture(autouse=True)
def _repository_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "fixtures" / "repository", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def write_file(name, *content):
    """Write `content`, which is one string or any number of manifests, to the file `name`."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content[0] if isinstance(content[0], str) else dump_yaml(content))


def run_pre_commit_hook(*files):
    return run_json_report(*shlex.split(PRE_COMMIT_HOOK["entry"])[1:], *files)


def get_unrendered_files(report):
    """Return the files of the findings, after asserting that all are `input/not-rendered` and the status is 0."""
    assert (report["status"], set(get_finding_ids(report))) == (0, {"input/not-rendered"})
    return [finding["file"] for finding in report["findings"]]


def get_source_files(report):
    return [result["source"].partition(":")[0] for result in report["results"]]


def collect_sarif_locations(*arguments, stdin=None):
    results = json.loads(run_cli("check", *arguments, "-o", "sarif", stdin=stdin).stdout)["runs"][0]["results"]
    locations = [result["locations"][0]["physicalLocation"] for result in results]
    return [(location["artifactLocation"]["uri"], location["region"]["startLine"]) for location in locations]


def test_check_skips_kustomize_patches_and_checks_their_base():
    report = run_json_report("check", "kustomize")
    assert (get_unrendered_files(report), get_source_files(report)) == (PATCH_FILES, ["kustomize/base/web.yaml"])
    assert "run `kubectl kustomize kustomize/too-large | podwright check -`" in join_finding_messages(report)
    assert run_cli("check", "kustomize").stdout.count("input/not-rendered") == 2
    assert run_cli("check", "kustomize", "--strict").exit_code == 1


@pytest.mark.parametrize("patch", PATCH_FILES)
def test_check_detects_patch_when_it_is_only_argument(patch):
    assert (
        get_unrendered_files(run_pre_commit_hook(patch))
        == get_unrendered_files(run_json_report("check", patch))
        == [patch]
    )


@pytest.mark.parametrize(
    "kustomization",
    [
        "patchesStrategicMerge: [patches/web.yaml]",
        "patchesJson6902: [{path: ./patches/web.yaml}]",
        "kind: Component\npatches: [patches/../patches/web.yaml]",
    ],
)
@pytest.mark.parametrize("name", ["kustomization.yml", "Kustomization"])
def test_check_detects_every_patch_list_syntax(name, kustomization):
    write_file(f"app/{name}", kustomization)
    write_file("app/patches/web.yaml", DEPLOYMENT)
    assert get_unrendered_files(run_pre_commit_hook("app/patches/web.yaml")) == ["app/patches/web.yaml"]


def test_check_skips_unlisted_patch_but_not_listed_resource():
    shutil.copy("kustomize/replicas/replicas.yaml", "kustomize/base/spare.yaml")
    assert get_unrendered_files(run_json_report("check", "kustomize/base")) == ["kustomize/base/spare.yaml"]
    write_file("kustomize/base/kustomization.yaml", "resources: [web.yaml, spare.yaml]")
    assert get_finding_ids(run_json_report("check", "kustomize/base")) == ["input/unreadable"]


@pytest.mark.parametrize(
    "text",
    ["patches: [{patch: '[]'}]", 'patchesStrategicMerge: ["a: 1\\nb: 2"]', "helmCharts: [{name: a}]", "bases: [../b]"],
)
def test_check_warns_when_kustomization_needs_rendering(text):
    write_file("app/kustomization.yaml", text)
    assert get_unrendered_files(run_json_report("check", "app")) == ["app/kustomization.yaml"]


@pytest.mark.parametrize("text", ["[", "- a", "resources: 5\nnamespace: [a]", "resources: [., {}]\npatches: [5, {}]"])
def test_check_reads_sibling_files_when_kustomization_is_invalid(text):
    write_file("kustomize/base/kustomization.yaml", text)
    assert get_source_files(run_json_report("check", "kustomize/base")) == ["kustomize/base/web.yaml"]


def test_check_evaluates_base_in_namespace_of_each_overlay():
    write_file("base/kustomization.yaml", "namespace: base\nresources: [pod.yaml]")
    write_file("base/pod.yaml", builders.build_pod("a", "declared", build_container(limits={"cpu": "2"})))
    write_file("dev/kustomization.yaml", "namespace: dev\nresources: [../base, sizes.yaml]")
    write_file("dev/sizes.yaml", builders.build_limit_range("sizes", "", max={"cpu": "1"}))
    write_file("prod/kustomization.yaml", "namespace: prod\nresources: [../base]")
    dev, prod = run_json_report("check", "base", "dev", "prod")["results"]
    assert [(result["namespace"], result["allowed"]) for result in (dev, prod)] == [("dev", False), ("prod", True)]
    assert Path("base/pod.yaml").read_text().splitlines()[dev["findings"][0]["line"] - 1].strip() == 'cpu: "2"'
    assert [result["namespace"] for result in run_pre_commit_hook("base/pod.yaml")["results"]] == ["base"]


def test_kustomization_namespace_renames_namespace_object():
    override = {"namespaceSelector": {"matchLabels": {"tier": "gold"}}, "spread": {"levels": []}}
    write_file("app/kustomization.yaml", "namespace: prod\nresources: [all.yaml]")
    write_file("app/all.yaml", builders.build_manifest("Namespace", "system", labels={"tier": "gold"}), DEPLOYMENT)
    (result,) = run_json_report("check", "app", "-", stdin=[{"kind": "Config", "overrides": [override]}])["results"]
    assert (result["namespace"], result["pod"]["spec"].get("topologySpreadConstraints")) == ("prod", None)


def test_check_warns_about_chart_templates_and_skips_values_files():
    assert (run_cli("check", "chart").exit_code, get_finding_ids(run_pre_commit_hook("chart/values.yaml"))) == (0, [])
    templates = ["chart/charts/db/templates/db.yaml", "chart/templates/web.yaml"]
    write_file("chart/charts/db/Chart.yaml", "name: db")
    write_file(templates[0], "{{- if .Values.on }}\nkind: Pod\n{{- end }}")
    write_file(templates[1], dump_yaml([DEPLOYMENT]).replace("name: web", 'name: "{{ .Release.Name }}"'))
    write_file("chart/values-prod.yaml", "apiVersion: apps/v1\nkind: DaemonSet")
    write_file("flux/values.yaml", "kind: DaemonSet\nreplicas: 2")
    for report in (run_json_report("check", "chart", "flux"), run_pre_commit_hook(*templates)):
        assert (get_unrendered_files(report), report["results"]) == (templates, [])
        assert join_finding_messages(report).count("run `helm template chart | podwright check -`") == 2


def test_check_reads_valid_yaml_in_templates_directory_outside_chart():
    write_file("out/templates/web.yaml", DEPLOYMENT)
    write_file("out/templates/jinja.yaml", "{% if a %}\nb: 1\n{% endif %}")
    report = run_json_report("check", "out")
    assert (get_unrendered_files(report), get_source_files(report)) == (
        ["out/templates/jinja.yaml"],
        ["out/templates/web.yaml"],
    )


@pytest.mark.parametrize(
    ("glob", "expected_files"),
    [
        ("test", ["a/web.yaml"]),
        ("a/test/", ["a/web.yaml"]),
        ("./a/test/**", ["a/web.yaml"]),
        ("**/deep/*", ["a/web.yaml"]),
        ("a/**/*.yml", ["a/web.yaml"]),
        ("a/*.y*ml", ["a/test/deep/web.yml"]),
        ("web.*", []),
        ("est", ["a/test/deep/web.yml", "a/web.yaml"]),
    ],
)
def test_exclude_applies_to_discovered_and_explicit_files(glob, expected_files):
    files = ["a/test/deep/web.yml", "a/web.yaml"]
    for path in files:
        write_file(path, DEPLOYMENT)
    for paths in (["a"], files, [Path("a").absolute()]):
        report = run_json_report("check", *paths, "--exclude", glob)
        assert [path.removeprefix(f"{Path.cwd()}/") for path in get_source_files(report)] == expected_files
        assert (report["status"], "Excluded: " in " ".join(report["notes"])) == (0, expected_files != files)


def test_note_names_file_that_provides_nodes():
    write_file("app/web.yaml", DEPLOYMENT)
    write_file("app/testdata/node.yaml", builders.build_node("n1"))
    assert "Nodes in app/testdata/node.yaml are treated as all of the cluster's nodes" in normalize_whitespace(
        run_cli("check", "app").stdout
    )
    assert "Nodes in" not in run_cli("check", "app", "--exclude=testdata").stdout
    write_file("state.yaml", builders.build_node("n2"))
    assert "node.yaml are added to the cluster's nodes" in normalize_whitespace(
        run_cli("check", "app", "--state=state.yaml").stdout
    )


def test_check_lists_hidden_directories_with_manifests():
    for name in ("app/.k8s/prod/web.yaml", "app/.git/web.yaml", "app/.cache/web.txt"):
        write_file(name, DEPLOYMENT)
    invocation = run_cli("check", "app")
    assert (invocation.exit_code, "only if named: app/.k8s." in invocation.stderr) == (2, True)
    write_file("app/compose.yaml", "services: {}")
    assert run_json_report("check", "app")["notes"] == ["Hidden, and read only if named: app/.k8s."]
    assert get_source_files(run_json_report("check", "app/.k8s")) == ["app/.k8s/prod/web.yaml"]


def test_sarif_maps_piped_input_to_helm_source_template():
    write_file("templates/here.yaml", "")
    source_comments = ["# Source: shop/templates/here.yaml\n", "# Source: db/templates/away.yaml\r\n", ""]
    text = "".join(f"---\n{comment}{dump_yaml([UNKNOWN_CLASS_DEPLOYMENT])}" for comment in source_comments)
    *template_locations, (file, line) = collect_sarif_locations("-", stdin=text)
    assert template_locations == [("templates/here.yaml", 1), ("db/templates/away.yaml", 1)]
    assert (file, text.splitlines()[line - 1].strip()) == ("stdin", "priorityClassName: gold")


def test_sarif_locates_config_errors():
    write_file("app/a.yaml", "kind: Config\nmode: loud")
    write_file("app/b.yaml", builders.build_manifest("ConfigMap", "podwright", data={"config.yaml": "mode: loud"}))
    assert collect_sarif_locations("app") == [("app/a.yaml", 2), ("app/b.yaml", 1)]
    assert run_cli("check", "app").stderr.startswith("Error: app/a.yaml:2: mode: ")


@pytest.mark.parametrize(("files", "expected_uri"), [(["-", "a.yaml", "b.yaml"], "a.yaml"), (["-"], "stdin")])
def test_sarif_locates_cluster_finding_in_first_file(files, expected_uri):
    report = Report(findings=[ReportFinding("cluster/forbidden", "warning", "you may not list nodes")])
    (result,) = build_sarif_log(report, ManifestInputs(files=files))["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"] == {"uri": expected_uri}
