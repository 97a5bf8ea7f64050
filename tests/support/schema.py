"""Generates webhook/documents/schema.json from the OpenAPI documents in a Git clone of Kubernetes.

Run it with `python -m tests.support.schema CLONE`. It reads the .0 release, or prerelease, of each minor version.
"""

import json
import subprocess
import sys
from functools import partial

from webhook.api.features import NEWEST_MINOR_VERSION, OLDEST_MINOR_VERSION
from webhook.api.kinds import API_RESOURCES
from webhook.documents.schema import SCHEMA_FILE

WORKLOAD_KINDS = [
    "Pod",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "ReplicaSet",
    "ReplicationController",
    "Job",
    "CronJob",
]
KINDS = [*WORKLOAD_KINDS, "LimitRange", "Namespace", "Node", "PriorityClass", "ResourceQuota"]
# Named types in the OpenAPI document that are not objects with fields.
TYPE_ALIASES = {"Time": "string", "Quantity": "quantity", "IntOrString": "int-or-string", "FieldsV1": "any"}


def fetch_schema(api):
    """Return the schema that the API server `api` serves."""
    return build_schema(lambda path: api.request("GET", f"/openapi/v3/{path}").require_body())


def build_schema(read_document):
    """Return the field types of KINDS and of every type that they reference, from OpenAPI v3 documents."""
    definitions, schema = {}, {}
    for version in sorted({API_RESOURCES[kind].api_version for kind in KINDS}):
        served_definitions = read_document(f"{'apis' if '/' in version else 'api'}/{version}")["components"]["schemas"]
        definitions |= {name.rpartition(".")[2]: definition for name, definition in served_definitions.items()}

    def format_field_type(field):
        match field:
            case {"allOf": [{"$ref": reference}]} | {"$ref": reference}:
                return register_type(reference.rpartition(".")[2])
            case {"items": item}:
                return f"[]{format_field_type(item)}"
            case {"additionalProperties": value}:
                return f"{{}}{format_field_type(value)}"
        return field["type"]

    def register_type(name):
        if name.endswith("Status"):  # Manifests do not set a status, so it is not validated.
            return "any"
        if name not in TYPE_ALIASES and name not in schema:
            fields = definitions[name].get("properties", {})  # An empty struct has no properties.
            schema[name] = {key: format_field_type(field) for key, field in fields.items()}
        return TYPE_ALIASES.get(name, name)

    for kind in KINDS:
        register_type(kind)
    return schema


def run_git(clone, *arguments):
    return subprocess.run(["git", "-C", clone, *arguments], check=True, capture_output=True, text=True).stdout


def read_released_document(clone, minor_version, path):
    release = f"v1.{minor_version}.0"
    tags = run_git(clone, "tag", "--list", f"{release}*").split()
    tag = release if release in tags else max(tags)
    return json.loads(run_git(clone, "show", f"{tag}:api/openapi-spec/v3/{path.replace('/', '__')}_openapi.json"))


def write_schema_file(clone):
    sections, known_types = [], {}
    for minor_version in range(OLDEST_MINOR_VERSION, NEWEST_MINOR_VERSION + 1):
        schema = build_schema(partial(read_released_document, clone, minor_version))
        lines = [
            f"{json.dumps(name)}: {json.dumps(fields)}"
            for name, fields in sorted(schema.items())
            if known_types.get(name) != fields
        ]
        sections.append(f'"1.{minor_version}": {{\n' + ",\n".join(lines) + "\n}")
        known_types |= schema
    SCHEMA_FILE.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    write_schema_file(sys.argv[1])
