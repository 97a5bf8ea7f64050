"""Reads manifests from files, directories and standard input."""

import codecs
import json
import os
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from webhook.documents.parser import Document, DocumentError, parse_documents

MAX_FILE_BYTES = 256 * 1024 * 1024
_MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")


def decode_text(data: bytes, source: str) -> str:
    """Decode `data` in its detected Unicode encoding. Raise DocumentError, naming `source`, if that fails."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(source, line, "is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def encode_text(text: str, original_data: bytes) -> bytes:
    """Encode `text` with the encoding and the byte order mark of `original_data`."""
    encoding = json.detect_encoding(original_data)
    # With a byte order mark, the detected codec writes the machine's byte order.
    if original_data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return f"\ufeff{text}".encode(f"{encoding}-be")
    return text.encode(encoding)


def get_source_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def read_text(path: str) -> str:
    """Return the text of the file at `path`, or of standard input if `path` is `-`."""
    return decode_text(read_bytes(path), get_source_name(path))


def read_bytes(path: str) -> bytes:
    """Like `read_text`, without decoding. Raise DocumentError if the file is unreadable or exceeds MAX_FILE_BYTES."""
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise DocumentError(path, None, error.strerror or "cannot be read") from None
    if len(data) > MAX_FILE_BYTES:
        raise DocumentError(get_source_name(path), None, f"is larger than {MAX_FILE_BYTES // 2**20} MiB; split it")
    return data


class FileListing:
    """Expands `paths` to files. A directory expands recursively to its YAML and JSON files, in sorted order."""

    def __init__(self, paths: Iterable[str], exclude: Iterable[str] = ()) -> None:
        self.files: list[str] = []
        # The files and directories that were skipped because they are hidden, or match an `exclude` glob.
        self.hidden: list[str] = []
        self.excluded: list[str] = []
        self._exclude_globs = [Path(os.path.relpath(glob)).parts for glob in exclude if glob]
        for path in paths:
            if path != "-" and os.path.isdir(path):  # noqa: PTH112
                self._add_directory(Path(path))
            elif path != "-" and any(map(self._is_excluded, (Path(path), *Path(path).parents))):
                self.excluded.append(path)
            else:
                self.files.append(path)

    def _add_directory(self, directory: Path) -> None:
        try:
            entries = [(entry, entry.is_dir() and not entry.is_symlink()) for entry in sorted(directory.iterdir())]
        except OSError:
            self.files.append(str(directory))  # The error is reported when the path is read.
            return
        for entry, is_directory in entries:
            if entry.name == ".git" or not (is_directory or _has_manifest_suffix(entry)):
                continue
            if self._is_excluded(entry):
                self.excluded.append(str(entry))
            elif entry.name.startswith("."):
                if not is_directory or any(map(_has_manifest_suffix, entry.rglob("*"))):
                    self.hidden.append(str(entry))
            elif is_directory:
                self._add_directory(entry)
            else:
                self.files.append(str(entry))

    def _is_excluded(self, path: Path) -> bool:
        return any(_matches_glob_suffix(Path(os.path.relpath(path)).parts, glob) for glob in self._exclude_globs)


def _has_manifest_suffix(path: Path) -> bool:
    return path.suffix.lower() in _MANIFEST_SUFFIXES


def _matches_glob_suffix(path_parts: tuple[str, ...], glob_parts: tuple[str, ...]) -> bool:
    """Return True if the trailing components of a path match a glob. `Path.match` does not support `**`."""
    if not glob_parts:
        return True
    if glob_parts[-1] == "**":
        return any(
            _matches_glob_suffix(path_parts[:part_count], glob_parts[:-1]) for part_count in range(len(path_parts) + 1)
        )
    return (
        bool(path_parts)
        and fnmatchcase(path_parts[-1], glob_parts[-1])
        and _matches_glob_suffix(path_parts[:-1], glob_parts[:-1])
    )


def read_manifests(paths: Iterable[str]) -> Iterator[Document | DocumentError]:
    """Yield the documents in the files and directories `paths`. Errors are yielded, not raised."""
    for path in FileListing(paths).files:
        try:
            yield from parse_manifests(read_text(path), get_source_name(path))
        except DocumentError as error:
            yield error


def parse_manifests(text: str, source: str) -> Iterator[Document | DocumentError]:
    """Yield the documents in `text`, with each item of a `List` as a separate document."""
    for document in parse_documents(text, source):
        yield from _flatten_list(document) if isinstance(document, Document) else [document]


def _flatten_list(document: Document) -> Iterator[Document | DocumentError]:
    match document.value:
        case {"kind": str(kind), "items": list(items)} if kind.lower().endswith("list"):
            item_lines = [document.get_line_number(f"/items/{index}") for index in range(len(items))]
            duplicate_keys_by_item = defaultdict(list)
            for key, line in document.duplicate_keys:
                duplicate_keys_by_item[max(bisect_right(item_lines, line) - 1, 0)].append((key, line))
            for index, item in enumerate(items):
                # The items of a PodList, as the API returns it, do not repeat their kind.
                if isinstance(item, dict) and kind.lower() != "list" and "kind" not in item:
                    item.update(apiVersion=document.value.get("apiVersion"), kind=kind.removesuffix("List"))
                if kind == "List" and not (isinstance(item, dict) and item.get("kind")):
                    yield document.build_error(
                        f"/items/{index}", "this item has no kind; add it, or look for a misplaced dash"
                    )
                    continue
                yield from _flatten_list(
                    replace(document, value=item, line=item_lines[index], duplicate_keys=duplicate_keys_by_item[index])
                )
        case {"apiVersion": "v1", "kind": "List", **rest} if any(rest[key] for key in rest.keys() - {"metadata"}):
            yield document.build_error("/items", "a List holds its objects under `items`, each starting with a dash")
        case _:
            yield document
