"""Comparison of public outputs with the golden files in tests/fixtures/golden/expected.

Set UPDATE_GOLDEN=1 to rewrite the files. Message texts and volatile values are masked; keys, key order, finding ids and
all other values are compared.
"""

import base64
import difflib
import json
import os
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import run_podwright

REPOSITORY_ROOT = Path(__file__).parents[2]
INPUT_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/golden/inputs"
EXPECTED_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/golden/expected"

_TEXT_KEYS = {"because", "description", "message", "messageExpression", "notes", "remedy", "summary", "text"}
_TEXT_KEYS |= {"blockedBy", "notMovable", "notOrdered", "notSpread"}
# A predicted pod-template-hash depends on the defaults that the API server stores in the template.
_VOLATILE_KEYS = {"caBundle", "pod-template-hash", "time"}
_FINDING_ID_PREFIX = re.compile(r"[a-z-]+/[a-z-]+: ")
_CEL_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CEL_VARIABLE = re.compile(r"(\bvariables\)?\.)(\w+)")
_CEL_MACRO_VARIABLE = re.compile(r"\.(?:all|exists|exists_one|filter|map|optMap|optFlatMap)\((\w+),")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True

    def represent_str(self, data):
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def assert_matches_golden(name, actual):
    """Compare `actual` with the golden file `name`.yaml, or rewrite that file if UPDATE_GOLDEN is 1."""
    path = EXPECTED_DIRECTORY / f"{name}.yaml"
    actual_text = yaml.dump(actual, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)
    if os.environ.get("UPDATE_GOLDEN") == "1":
        path.write_text(actual_text)
    expected_text = path.read_text() if path.exists() else ""
    if actual_text != expected_text:
        diff = difflib.unified_diff(
            expected_text.splitlines(), actual_text.splitlines(), "expected", "actual", lineterm=""
        )
        header = f"The output differs from {path.name}. If the change is intended, rerun with UPDATE_GOLDEN=1."
        pytest.fail("\n".join([header, *diff]), pytrace=False)


def run_command(*arguments, working_directory=INPUT_DIRECTORY):
    """Run this checkout's `podwright` in `working_directory`, so that the paths in its output are relative."""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "COLUMNS": "200"}
    process = run_podwright(*arguments, cwd=working_directory, env=environment)
    assert process.stdout, process.stderr
    return process


def capture_output(*arguments, output_format="json"):
    """Return the exit status and the parsed, masked output of a command run with `-o output_format`."""
    process = run_command(*arguments, "-o", output_format)
    is_json = output_format in ("json", "sarif")
    documents = [json.loads(process.stdout)] if is_json else list(yaml.safe_load_all(process.stdout))
    return {"exitStatus": process.returncode, "documents": mask_output(documents)}


def load_input(filename):
    return list(yaml.safe_load_all((INPUT_DIRECTORY / filename).read_text()))


def mask_output(value):
    """Return a copy of `value` with placeholders for message texts, CEL identifiers and volatile values."""
    if isinstance(value, list):
        return [mask_output(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "matchConditions" in value or "validations" in value:
        value = _mask_cel_identifiers(value)
    masked = {}
    for key, item in value.items():
        if key in _TEXT_KEYS or key == "warnings" or (key == "values" and "severity" in value):
            masked[key] = _mask_text(item)
        elif key in _VOLATILE_KEYS and item:
            masked[key] = f"<{key}>"
        else:
            masked[key] = mask_output(item)
    return masked


def _mask_text(value):
    """Mask each non-empty string in `value`, except for the finding id that starts a line."""
    if isinstance(value, list):
        return [_mask_text(item) for item in value]
    if not isinstance(value, str) or not value:
        return mask_output(value)
    matches = map(_FINDING_ID_PREFIX.match, value.splitlines())
    return " ".join(f"{match[0]}<text>" for match in matches if match) or "<text>"


def _mask_cel_identifiers(spec):
    """Replace the names of variables and match conditions in `spec` with their indexes, also in expressions."""
    indexes = {variable["name"]: index for index, variable in enumerate(spec.get("variables", []))}

    def mask_expression(expression):
        if any(" " in literal for literal in re.findall(_CEL_STRING, expression)):
            return "<text>"  # The expression builds a message.
        expression = _CEL_VARIABLE.sub(lambda match: f"{match[1]}<{indexes[match[2]]}>", expression)
        macro_variables = set(_CEL_MACRO_VARIABLE.findall(expression))
        tokens = rf"{_CEL_STRING}|(?<![\w.])(?<!\.\?)\w+"  # The first alternative skips string literals.
        return re.sub(tokens, lambda match: "_" if match[0] in macro_variables else match[0], expression)

    def mask_entry(index, entry):
        name = {"name": f"<{index}>"} if "name" in entry else {}
        return entry | name | {"expression": mask_expression(entry["expression"])}

    keys = [key for key in ("matchConditions", "variables", "validations") if key in spec]
    return spec | {key: [mask_entry(index, entry) for index, entry in enumerate(spec[key])] for key in keys}


def build_review(request):
    """Complete a partial AdmissionRequest from reviews.yaml. Return its endpoint and the AdmissionReview."""
    request = dict(request)
    endpoint, manifest = request.pop("endpoint"), request["object"]
    group, _, version = manifest["apiVersion"].rpartition("/")
    request |= {
        "kind": {"group": group, "version": version, "kind": manifest["kind"]},
        "resource": {"group": group, "version": version, "resource": f"{manifest['kind'].lower()}s"},
        "name": manifest["metadata"]["name"],
        "namespace": manifest["metadata"]["namespace"],
        "operation": "CREATE",
    }
    return endpoint, {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}


def decode_patch(response):
    """Return the AdmissionResponse `response` with its base64 patch, if any, decoded."""
    return response | ({"patch": json.loads(base64.b64decode(response["patch"]))} if "patch" in response else {})


def parse_metrics(exposition):
    """Return the type, sample names and label sets of each Podwright metric in `exposition`, without values."""
    metrics = {}
    for family in text_string_to_metric_families(exposition):
        if family.name.startswith("process_"):  # The client library exports these, and only on Linux.
            continue
        label_sets = {
            ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()) if name != "le")
            for sample in family.samples
        }
        buckets = list(dict.fromkeys(sample.labels["le"] for sample in family.samples if "le" in sample.labels))
        fields = {
            "type": family.type,
            "samples": sorted({sample.name for sample in family.samples} - {family.name}),
            "labels": sorted(label_sets - {""}),
            "buckets": buckets,
        }
        metrics[family.name] = {key: value for key, value in fields.items() if value}
    return dict(sorted(metrics.items()))
