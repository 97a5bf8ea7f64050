"""Sets fields in a manifest file, preserving its formatting and comments."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import yaml

from webhook.documents.parser import Document, DocumentError, parse_documents

# The start offset, the end offset and the replacement text.
_TextEdit = tuple[int, int, str]


def set_spec_fields(text: str, document: Document, fields: dict[str, str | int]) -> str:
    """Return `text` with `fields` set in its spec. Raise DocumentError if the edit cannot be verified.

    `text` must contain only `document`, and the values of `fields` must need no quoting in YAML.
    """
    try:
        edits = _compute_edits(text, fields)
    except (yaml.YAMLError, ValueError):
        edits = []
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    # Anchors and merge keys can change the meaning of an edit, so the result is parsed again and compared.
    expected = document.value | {"spec": document.value["spec"] | fields}
    actual = [isinstance(parsed, Document) and parsed.value for parsed in parse_documents(text, document.source)]
    if actual != [expected]:
        assignments = " and ".join(f"`{key}: {value}`" for key, value in fields.items())
        raise document.build_error(
            "/spec", f"cannot be edited safely and is left unchanged; set {assignments} manually"
        )
    return text


def replace_file(path: str, data: bytes) -> None:
    """Atomically replace the file at `path` with `data`, preserving its mode and owner, or raise DocumentError.

    The name of the temporary directory starts with a dot, so the kubelet ignores it.
    """
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".podwright-", dir=target.parent) as temporary_directory:
            temporary_file, target_stat = Path(temporary_directory) / target.name, target.stat()
            with temporary_file.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if (temporary_file.stat().st_uid, temporary_file.stat().st_gid) != (target_stat.st_uid, target_stat.st_gid):
                os.chown(temporary_file, target_stat.st_uid, target_stat.st_gid)
            shutil.copystat(target, temporary_file)
            temporary_file.touch()
            temporary_file.replace(target)
    except OSError as error:
        raise DocumentError(path, None, f"cannot be replaced and is left unchanged: {error.strerror}") from None


def _compute_edits(text: str, fields: dict[str, str | int]) -> list[_TextEdit]:
    # PyYAML's Python scanner reports character offsets, but rejects the tabs that libyaml and JSON allow.
    roots = yaml.compose_all(text.replace("\t", " "), yaml.SafeLoader)
    (root,) = (node for node in roots if isinstance(node, yaml.MappingNode))
    *_, (spec_key, spec) = (pair for pair in root.value if pair[0].value == "spec")
    first_key = spec.value[0][0].start_mark
    format_scalar = json.dumps if text[first_key.index] == '"' and spec.flow_style else str

    edits, missing_fields = [], dict(fields)
    for key, value in spec.value:
        if key.value in fields:
            missing_fields.pop(key.value, None)
            start, end = value.start_mark.index, value.end_mark.index
            edits.append((start, end, (" " if start == end else "") + format_scalar(fields[key.value])))
    entries = [f"{format_scalar(key)}: {format_scalar(value)}" for key, value in missing_fields.items()]

    if spec.flow_style:
        preceding_text = text[: first_key.index]
        separator = preceding_text[len(preceding_text.rstrip()) :] or " "
        return [*edits, (first_key.index, first_key.index, "".join(f"{entry},{separator}" for entry in entries))]
    # Insert directly below `spec:`, so that no comment is separated from its key.
    line_end = re.compile(r"\r\n?|\n").search(text, spec_key.end_mark.index)
    if line_end is None:
        return []
    added_lines = "".join(" " * first_key.column + entry + line_end[0] for entry in entries)
    return [*edits, (line_end.end(), line_end.end(), added_lines)]
