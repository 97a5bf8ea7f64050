"""Detects how kustomize and Helm use the files in a repository, without rendering them."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from webhook.documents.files import read_manifests
from webhook.documents.parser import Document

KUSTOMIZATION_FILES = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_RESOURCE_KEYS = ("resources", "bases", "components")
_PATCH_KEYS = ("patches", "patchesStrategicMerge", "patchesJson6902")
# With these keys, a kustomization can change pods in ways that are not visible in any manifest.
_TRANSFORMER_KEYS = ("helmCharts", "generators", "transformers", "replacements")


@dataclass
class Kustomization:
    directory: Path
    namespace: str
    resources: list[Path]
    # The entries of `resources` that are Components, in order.
    components: list[Path]
    patches: list[Path]
    has_transformers: bool


class ManifestRepository:
    """The kustomizations and Helm charts in the directories that contain `files`, and in their ancestors."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files = {_to_absolute_path(file) for file in files}
        parents = {file.parent for file in self._files}
        directories = sorted({directory for parent in parents for directory in (parent, *parent.parents)})
        self._chart_directories = {path for path in directories if os.path.isfile(path / "Chart.yaml")}  # noqa: PTH113
        self._kustomizations = {
            directory: kustomization for directory in directories if (kustomization := _load_kustomization(directory))
        }
        self._kustomizations_by_resource: dict[Path, list[Kustomization]] = defaultdict(list)
        self._kustomization_by_patch: dict[Path, Kustomization] = {}
        for kustomization in self._kustomizations.values():
            self._kustomization_by_patch |= dict.fromkeys(kustomization.patches, kustomization)
            for resource in kustomization.resources:
                self._kustomizations_by_resource[resource].append(kustomization)

    def explain_unrendered_file(self, file: str) -> str | None:
        """Return a hint with the render command if `file` can be checked only after rendering, otherwise None."""
        path = _to_absolute_path(file)
        for directory in reversed(path.parents):  # A subchart is rendered as part of its parent chart.
            if directory in self._chart_directories and "templates" in path.relative_to(directory).parts[:-1]:
                return _format_render_hint("Helm templates are not checked", "helm template", directory)
        if path in self._kustomization_by_patch and path not in self._kustomizations_by_resource:
            return _format_render_hint(
                "kustomize patches are not checked", "kubectl kustomize", self._kustomization_by_patch[path].directory
            )
        if path.name in KUSTOMIZATION_FILES and (kustomization := self._kustomizations.get(path.parent)):
            unread_resources = [
                resource
                for resource in kustomization.resources
                if resource not in self._files and resource not in self._kustomizations
            ]
            if kustomization.has_transformers or unread_resources:
                return _format_render_hint(
                    "what this kustomization builds is not checked", "kubectl kustomize", kustomization.directory
                )
        return None

    def explain_unlisted_file(self, file: str) -> str | None:
        """Return a hint if an enclosing kustomization does not list `file`, as when its entry is commented out."""
        path = _to_absolute_path(file)
        directory = next((parent for parent in path.parents if parent in self._kustomizations), None)
        if directory is None or path in self._kustomizations_by_resource:
            return None
        return _format_render_hint(
            "this looks like a kustomize patch, so it is not checked", "kubectl kustomize", directory
        )

    def is_chart_values(self, file: str) -> bool:
        path = _to_absolute_path(file)
        return path.parent in self._chart_directories and "values" in path.name

    def list_namespaces(self, file: str) -> list[str]:
        """Return the namespaces that kustomizations set on the objects in `file`. "" means that none is set."""
        return sorted(self._resolve_namespaces(_to_absolute_path(file), ()))

    def _resolve_namespaces(self, resource: Path, visited: tuple[Path, ...]) -> set[str]:
        # An overlay's namespace replaces that of its base.
        return {
            overlay_namespace or kustomization.namespace or self._resolve_component_namespace(kustomization, resource)
            for kustomization in self._kustomizations_by_resource.get(resource, ())
            if kustomization.directory not in visited
            for overlay_namespace in self._resolve_namespaces(
                kustomization.directory, (*visited, kustomization.directory)
            )
        } or {""}

    def _resolve_component_namespace(self, parent: Kustomization, resource: Path) -> str:
        """Return the namespace that a Component of `parent` sets on `resource`, or "".

        A Component's namespace applies to all resources accumulated before it, and the last Component takes precedence.
        """
        for directory in reversed(parent.components):
            if (component := self._kustomizations.get(directory)) and component.namespace:
                return component.namespace
            if directory == resource:
                break
        return ""


def parse_helm_sources(text: str) -> list[tuple[int, str]]:
    """Parse `helm template` output to (line number, template path) pairs. The path of a `---` line is empty."""
    sources = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r"---|# Source: (.*\S)", line):
            sources.append((line_number, match[1] or ""))
    return sources


def _load_kustomization(directory: Path) -> Kustomization | None:
    for document in read_manifests(str(directory / name) for name in KUSTOMIZATION_FILES):
        if isinstance(document, Document) and isinstance(fields := document.value, dict):
            # A patch is a path, a mapping with a path, or inline text, alone or in a mapping.
            patches = [
                patch.get("path") if isinstance(patch, dict) else patch
                for patch in _collect_entries(fields, _PATCH_KEYS)
            ]
            patch_paths = [directory / patch for patch in patches if isinstance(patch, str) and "\n" not in patch]
            return Kustomization(
                directory,
                namespace if isinstance(namespace := fields.get("namespace"), str) else "",
                resources=_resolve_paths(directory, fields, _RESOURCE_KEYS),
                components=_resolve_paths(directory, fields, ("components",)),
                patches=list(map(_to_absolute_path, patch_paths)),
                has_transformers=len(patch_paths) < len(patches) or bool(_collect_entries(fields, _TRANSFORMER_KEYS)),
            )
    return None


def _resolve_paths(directory: Path, fields: dict[str, Any], keys: tuple[str, ...]) -> list[Path]:
    return [_to_absolute_path(directory / entry) for entry in _collect_entries(fields, keys) if isinstance(entry, str)]


def _collect_entries(fields: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    return [entry for key in keys if isinstance(fields.get(key), list) for entry in fields[key]]


def _to_absolute_path(path: str | Path) -> Path:
    """Normalize `path` without resolving symlinks: a symlinked file belongs to the directory that contains the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _format_render_hint(reason: str, render_command: str, directory: Path) -> str:
    display_path = directory.relative_to(Path.cwd()) if directory.is_relative_to(Path.cwd()) else directory
    return f"{reason}; run `{render_command} {shlex.quote(str(display_path))} | podwright check -`"
