"""Files are parsed as kubectl parses them, and each error names its file, line and cause."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from webhook.documents.files import read_manifests
from webhook.documents.parser import Document, DocumentError, parse_documents
from webhook.documents.serializer import dump_yaml
from webhook.sandbox import binaries

POD_YAML = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: café 🚀\nspec:\n  priority: 5\n"
POD_MANIFEST = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "café 🚀"}, "spec": {"priority": 5}}
AMBIGUOUS_VALUES = [
    "y",
    "n",
    "Y",
    "yes",
    "NO",
    "on",
    "Off",
    "True",
    "~",
    "null",
    "Null",
    "0777",
    "0o17",
    "089",
    "0x1F",
    "0b11",
    "1_000",
    "+5",
    "-0",
    "1e3",
    "1.50",
    ".5",
    "5.",
    "1e-2",
    "1:30",
    "=",
    "2024-01-02",
    "2024-01-02T03:04:05Z",
    "0.1.2",
    "1e",
    "0x",
    "100m",
    "1Gi",
    "'5'",
    '"yes"',
    "12345678901234567890123",
    "+",
    ".",
    "_1",
    "1__0",
    "0_7",
    "1E3",
    "-.5",
]
AMBIGUOUS_VALUES += [
    "!!str 5",
    '!!int "5"',
    "{1: a, true: b}",
    "{<<: {a: 1}, a: 2}",
    "{a: 2, <<: {a: 1}}",
    "[&x 1, &x 2, *x]",
]
AMBIGUOUS_VALUES += ["{<<: [{a: 1}, {a: 2, b: 3}]}", "{a: 1, a: 2}", '"\\u00e9\\t"', "[a, {b: }]"]


def write_and_read(tmp_path, data):
    path = tmp_path / "input.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [
        str(result).removeprefix(f"{tmp_path}/") if isinstance(result, DocumentError) else result.value
        for result in read_manifests([str(path)])
    ]


def test_scalars_and_merge_keys_match_kubectl(kubernetes):
    text = "apiVersion: x.io/v1\nkind: X\nmetadata: {name: x}\nspec:\n" + "".join(
        f"- {value}\n" for value in AMBIGUOUS_VALUES
    )
    kubectl = [binaries.ensure_control_plane(kubernetes) / "kubectl", "label", "--local", "-f-", "-ojson", "a=b"]
    expected = json.loads(subprocess.run(kubectl, input=text, capture_output=True, text=True, check=True).stdout)
    (document,) = parse_documents(text, "test")
    assert list(zip(AMBIGUOUS_VALUES, document.value["spec"], strict=True)) == list(
        zip(AMBIGUOUS_VALUES, expected["spec"], strict=True)
    )


@pytest.mark.parametrize(
    "data",
    [
        POD_YAML.encode("utf-8-sig"),
        POD_YAML.encode("utf-16"),
        ("\ufeff" + POD_YAML).encode("utf-16-be"),
        POD_YAML.replace("\n", "\r\n"),
        f"---\n# nothing\n---\n{POD_YAML}...\n--- # the end\n",
        f"%YAML 1.1\n---\n{POD_YAML}",
        json.dumps(POD_MANIFEST, indent="\t"),
        json.dumps(POD_MANIFEST, ensure_ascii=False).encode("utf-8-sig"),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [POD_MANIFEST]}),
        json.dumps(
            {"apiVersion": "v1", "kind": "PodList", "items": [{key: POD_MANIFEST[key] for key in ("metadata", "spec")}]}
        ),
    ],
    ids=lambda data: ascii(data[:12]),
)
def test_read_manifests_returns_same_object_for_each_encoding_and_format(tmp_path, data):
    assert write_and_read(tmp_path, data) == [POD_MANIFEST]


def test_read_manifests_reads_consecutive_json_objects(tmp_path):
    assert write_and_read(tmp_path, json.dumps(POD_MANIFEST) * 2) == [POD_MANIFEST, POD_MANIFEST]


def test_read_manifests_reads_concatenated_files_with_byte_order_marks(tmp_path):
    assert write_and_read(tmp_path, f"\ufeff{POD_YAML}\ufeff---\n{POD_YAML}---\n\ufeff{POD_YAML}") == [POD_MANIFEST] * 3


ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{depth + 1}: &a{depth + 1} [{f'*a{depth}, ' * 8}]\n" for depth in range(12)
)


@pytest.mark.parametrize(
    ("invalid_document", "line", "cause"),
    [
        ("a:\n\tb: 1\n", 2, "indented with a tab"),
        ("a: 1\n```\n", 2, "Markdown fence"),
        ("a:\xa01\nb: 2\n", 1, "no-break space"),
        ("a: [1\nb: 2\n", 2, "is not valid YAML"),
        ("a: 1\nname: {{ .Values.name }}\n", 2, "unrendered template"),
        ("{{- if .Values.on }}\na: 1\n{{- end }}\n", 1, "unrendered template"),
        ("a: 1\nb: \x07\n", 2, 'the character "\\u0007"'),
        ("a: &a [*a]\n", 1, "no finished anchor"),
        (ALIAS_BOMB, 4, "aliases expand"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]\n", 2, "aliases expand"),
        ("[" * 100_000 + "\n", 1, "nested more than 100"),
        ("a: 1\n<<: 5\n", 2, "takes a mapping"),
    ],
    ids=lambda parameter: str(parameter)[:20],
)
def test_invalid_document_yields_one_line_error_and_adjacent_documents_are_read(
    tmp_path, invalid_document, line, cause
):
    preceding_value, error, following_value = write_and_read(
        tmp_path, f"{POD_YAML}---\n{invalid_document}---\n{POD_YAML}"
    )
    assert preceding_value == following_value == POD_MANIFEST
    assert error.startswith(f"input.yaml:{line + 7}: ")
    assert cause in error
    assert "\n" not in error


def test_unrendered_template_is_reported_once_per_file(tmp_path):
    assert len(write_and_read(tmp_path, "name: {{ .Values.name }}\n---\n" * 5)) == 1


def test_read_manifests_reports_line_of_invalid_encoding(tmp_path):
    assert write_and_read(tmp_path, "a: 1\nb: café\n".encode("latin-1")) == [
        "input.yaml:2: is not UTF-8 or UTF-16 text; save it as UTF-8"
    ]


def test_list_items_have_separate_lines_and_duplicate_keys(tmp_path):
    (tmp_path / "list.yaml").write_text("kind: List\nitems:\n- kind: A\n- kind: B\n  a: 1\n  a: 2\n")
    lines_and_duplicates = [(document.line, document.duplicate_keys) for document in read_manifests([str(tmp_path)])]
    assert lines_and_duplicates == [(3, []), (4, [("a", 6)])]


def test_read_manifests_sorts_directory_and_skips_hidden_and_non_manifest_files(tmp_path):
    for name in ("b.yml", "a/c.JSON", ".git/d.yaml", "README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"kind": name}))
    assert [document.value["kind"] for document in read_manifests([str(tmp_path)])] == ["a/c.JSON", "b.yml"]


strings = st.text(st.characters(codec="utf-8"), max_size=12) | st.sampled_from(
    [*AMBIGUOUS_VALUES, "<<", "---", "a\n---\nb"]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | strings,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(strings, children, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(strings, json_values, min_size=1, max_size=3))
def test_yaml_and_json_round_trip(value):
    for text in (dump_yaml([value]), json.dumps(value), json.dumps(value, ensure_ascii=False, indent=1)):
        assert [document.value for document in parse_documents(text, "test")] == [value]


@given(st.text("{}[]:,-&*!<|>?#%'\"\\ \n\ta1", max_size=30))
def test_parse_documents_yields_only_documents_or_errors_for_any_text(text):
    assert all(isinstance(result, Document | DocumentError) for result in parse_documents(text, "test"))
