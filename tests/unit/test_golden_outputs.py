"""Golden tests of the public outputs that need no control plane. See tests/support/golden.py."""

import json
import re
import shutil
import ssl
from importlib.metadata import version
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import click
import pytest
import yaml

from manifests.generate import render_generated_files
from tests.support import golden
from webhook.cli.main import main
from webhook.sandbox.processes import wait_for
from webhook.sandbox.server import WebhookProcess

CHECK_ARGUMENTS = ("check", "manifests", "--config=config.yaml", "--state=state.yaml")


@pytest.mark.parametrize("output_format", ["json", "yaml"])
def test_check_report(output_format):
    golden.assert_matches_golden("check", golden.capture_output(*CHECK_ARGUMENTS, output_format=output_format))


def test_check_sarif():
    golden.assert_matches_golden("check-sarif", golden.capture_output(*CHECK_ARGUMENTS, output_format="sarif"))


@pytest.mark.parametrize("output_format", ["json", "yaml"])
def test_limits_report(output_format):
    actual = golden.capture_output("limits", "-f", "state.yaml", "--config=config.yaml", output_format=output_format)
    golden.assert_matches_golden("limits", actual)


def test_static_finding_ids_and_written_files(tmp_path):
    """`static` prints only a table, so its interface is the exit status, the finding ids and the written files."""
    directory = shutil.copytree(golden.INPUT_DIRECTORY / "static", tmp_path / "static")
    process = golden.run_command("static", ".", working_directory=directory)
    write_process = golden.run_command("static", "--write", ".", working_directory=directory)
    actual = {
        "exitStatus": process.returncode,
        "findings": re.findall(r"(?:error|warning) +static/[a-z-]+", process.stdout),
        "writeExitStatus": write_process.returncode,
        "files": {path.name: path.read_text() for path in sorted(directory.iterdir())},
    }
    golden.assert_matches_golden("static", actual)


@pytest.fixture(scope="module")
def ca_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    golden.run_command("certs", directory)
    return directory / "ca.crt"


def render_manifests(*arguments):
    """Return the masked objects that `podwright manifests` prints, by kind and name."""
    text = golden.run_command("manifests", *arguments).stdout
    text = text.replace(f"podwright:{version('podwright')}", "podwright:<version>")
    text = re.sub(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", "<certificate>", text, flags=re.DOTALL)
    manifests = golden.mask_output(list(yaml.safe_load_all(text)))
    return {f"{manifest['kind']}/{manifest['metadata']['name']}": manifest for manifest in manifests}


def test_default_manifests():
    golden.assert_matches_golden("manifests-default", render_manifests())


def test_manifests_with_all_features(ca_file):
    actual = render_manifests(
        "--config=config-all-features.yaml",
        "--namespace=scheduling",
        "--image=registry.example.com/scheduling:1",
        "--tls=cert-manager",
        f"--client-ca={ca_file}",
        "--network-policy",
        "--monitoring",
    )
    golden.assert_matches_golden("manifests-all-features", actual)


def test_manifests_with_url(ca_file):
    actual = render_manifests("--url=https://127.0.0.1:8443", f"--ca-file={ca_file}")
    golden.assert_matches_golden("manifests-url", actual)


def normalize_schema(schema, definitions):
    """Return `schema` with each $ref inlined from `definitions`, and without titles and descriptions."""
    if isinstance(schema, list):
        return [normalize_schema(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].removeprefix("#/$defs/")] | schema
    omitted_keys = ("$defs", "$ref", "description", "title")
    return {key: normalize_schema(value, definitions) for key, value in schema.items() if key not in omitted_keys}


def test_config_schema_and_helm_values_schema():
    generated_files = render_generated_files(golden.REPOSITORY_ROOT)
    config_schema, values_schema = (
        normalize_schema(schema := json.loads(generated_files[path]), schema["$defs"])
        for path in ("manifests/config.schema.json", "manifests/chart/values.schema.json")
    )
    golden.assert_matches_golden("config-schema", config_schema)
    assert values_schema["properties"].pop("config") | {"$schema": config_schema["$schema"]} == config_schema
    golden.assert_matches_golden("helm-values-schema", values_schema)


def describe_parameters(command, context):
    """Return the options of `command` by flag and its arguments by metavar, without Python names and help texts."""
    parameters = {}
    for parameter in command.get_params(context):
        info = parameter.to_info_dict()
        is_option = isinstance(parameter, click.Option)
        name = ", ".join(sorted([*info["opts"], *info["secondary_opts"]])) if is_option else parameter.metavar
        fields = {"type": info["type"]["param_type"]}
        fields |= {key: info["type"].get(key) for key in ("choices", "min", "max")}
        fields |= {key: info.get(key) for key in ("default", "required", "multiple", "envvar", "hidden")}
        fields["variadic"] = info["nargs"] == -1
        parameters[name] = {key: value for key, value in fields.items() if value is not None and value is not False}
    return dict(sorted(parameters.items()))


def test_commands_and_flags():
    context = click.Context(main, **main.context_settings)
    commands = {"podwright": main} | {name: main.get_command(context, name) for name in main.list_commands(context)}
    text = json.dumps({name: describe_parameters(command, context) for name, command in commands.items()})
    actual = json.loads(text.replace(f"podwright:{version('podwright')}", "podwright:<version>"))
    golden.assert_matches_golden("commands", actual)


@pytest.fixture(scope="module")
def server_outputs(tmp_path_factory):
    """The responses, decision log lines and metrics of `podwright serve --state` after the requests in reviews.yaml."""
    arguments = (f"--state={golden.INPUT_DIRECTORY}/state.yaml", f"--config={golden.INPUT_DIRECTORY}/config.yaml")
    with WebhookProcess(tmp_path_factory.mktemp("server"), *arguments) as server:
        tls_context = ssl.create_default_context(cafile=server.tls_dir / "ca.crt")
        opener = build_opener(ProxyHandler({}), HTTPSHandler(context=tls_context))
        reviews = []
        for endpoint, review in map(golden.build_review, golden.load_input("reviews.yaml")):
            headers = {"Content-Type": "application/json"}
            request = Request(f"{server.url}/{endpoint}", json.dumps(review).encode(), headers)
            with opener.open(request, timeout=10) as response:
                body = json.load(response)
            reviews.append(body | {"response": golden.decode_patch(body["response"])})
        wait_for("one decision log line per review", lambda: len(server.read_log('"decision"')) == len(reviews))
        return {"reviews": reviews, "log": server.read_log('"decision"'), "metrics": server.probe("/metrics")[1]}


def test_admission_review_responses(server_outputs):
    golden.assert_matches_golden("reviews", golden.mask_output(server_outputs["reviews"]))


def test_decision_log_lines(server_outputs):
    golden.assert_matches_golden("decision-log", golden.mask_output(server_outputs["log"]))


def test_metrics(server_outputs):
    golden.assert_matches_golden("metrics", golden.parse_metrics(server_outputs["metrics"]))
