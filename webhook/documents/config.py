"""Parses the config, with errors that name the line, the key and the cause."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from webhook.admission.cel.policy import find_size_limit_error
from webhook.api.json_pointer import escape_pointer_token
from webhook.api.meta import Manifest
from webhook.documents.files import read_text
from webhook.documents.parser import Document, DocumentError, parse_documents
from webhook.errors import PodwrightError
from webhook.policy.config import CONFIG_KEY, CONFIG_MAP_NAME, Config
from webhook.policy.resolver import PolicyResolver

# The size limit of a ConfigMap.
MAX_CONFIG_BYTES = 1024 * 1024
_MAX_ERRORS = 10


# A line number, or None if the problem concerns the whole source, and a message.
ConfigProblem = tuple[int | None, str]


class ConfigError(PodwrightError):
    """The config in `source` is invalid. `str()` returns one line for each of `problems`."""

    def __init__(self, source: str, problems: Iterable[ConfigProblem]) -> None:
        self.problems = list(problems)
        self.formatted_problems = [str(DocumentError(source, line, message)) for line, message in self.problems]
        super().__init__("\n".join(self.formatted_problems))


def load_config(path: str | None) -> Config:
    """Return the config in the file `path`, or the default config if `path` is None."""
    return parse_config(read_text(path), path) if path else Config()


def parse_config(text: str, source: str = CONFIG_KEY) -> Config:
    """Parse `text`, which error messages call `source`. Raise `ConfigError` if it is invalid."""
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(source, [(None, "is larger than 1 MiB")])
    documents = list(parse_documents(text.removeprefix("\ufeff"), source))
    for document in documents:
        if isinstance(document, DocumentError):
            raise ConfigError(source, [(document.line, document.cause)])
    match documents:
        case [Document() as document]:
            return validate_config_document(document)
        case []:
            # A file is also empty while it is being rewritten. Using the defaults then would delete the
            # ValidatingAdmissionPolicy.
            raise ConfigError(source, [(None, "is empty; for the defaults, write `kind: Config`")])
    raise ConfigError(source, [(documents[1].line, "a second document starts here; the config must be one document")])


def find_config(document: Document) -> Config | None:
    """Return the config if `document` is a Config or Podwright's ConfigMap, and otherwise None."""
    match document.value:
        case {"kind": "Config", **rest} if "podwright" in str(rest.get("apiVersion", "podwright")):
            return validate_config_document(document)
        case {"kind": "ConfigMap", "metadata": {"name": name}} if name == CONFIG_MAP_NAME:
            return _parse_embedded_config(document.value, document.source, document.line)
    return None


def parse_config_map(config_map: Manifest, source: str) -> Config:
    """Parse the config in `config_map`, which error messages call `source`. Raise `ConfigError` if it is invalid."""
    return _parse_embedded_config(config_map, source, None)


def _parse_embedded_config(config_map: Manifest, source: str, line: int | None) -> Config:
    """Parse the config in `config_map`, and report every problem at the ConfigMap's `line` in `source`."""
    data = config_map.get("data")
    if not isinstance(data, dict) or not isinstance(data.get(CONFIG_KEY), str):
        raise ConfigError(source, [(line, f"ConfigMap {CONFIG_MAP_NAME} has no text under the key {CONFIG_KEY}")])
    try:
        return parse_config(data[CONFIG_KEY])
    except ConfigError as error:
        raise ConfigError(source, [(line, message) for message in error.formatted_problems]) from None


def validate_config_document(document: Document) -> Config:
    """Return the config in `document`. Raise `ConfigError` with up to `_MAX_ERRORS` problems if it is invalid."""
    problems: list[ConfigProblem] = [(line, f"{key} is given twice; keep one") for key, line in document.duplicate_keys]
    if isinstance(document.value, dict) and document.value.get("kind") == "ConfigMap":
        raise ConfigError(document.source, [(None, f"this is a ConfigMap; pass the text of its key {CONFIG_KEY}")])
    try:
        config = Config.model_validate(document.value)
    except ValidationError as error:
        problems += [_convert_validation_error(document, details) for details in error.errors()[:_MAX_ERRORS]]
    if problems:
        raise ConfigError(document.source, problems[:_MAX_ERRORS])
    if cause := find_size_limit_error(PolicyResolver(config)):
        raise ConfigError(document.source, [(None, f"the config is too large to enforce: {cause}")])
    return config


def _convert_validation_error(document: Document, error: ErrorDetails) -> ConfigProblem:
    location = [segment for segment in error["loc"] if segment != "[key]"]
    name = "".join(f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in location).lstrip(".")
    pointer = "".join(f"/{escape_pointer_token(str(segment))}" for segment in location)
    return document.get_line_number(pointer), f"{name or 'the config'}: {_format_error_cause(error, location)}"


def _format_error_cause(error: ErrorDetails, location: list[int | str]) -> str:
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            keys = _list_valid_keys(location[:-1])
            closest_keys = difflib.get_close_matches(str(location[-1]), keys, n=1, cutoff=0)
            return f"unknown key; the nearest is {closest_keys[0]} (valid here: {', '.join(keys)})"
        case "missing":
            return "is required"
        case "value_error":
            return str(error["ctx"]["error"])
        case _ if value is None:
            return "has no value; set one or remove the key"
        case "model_type" | "dict_type":
            return "must be a mapping"
        case "string_type" if isinstance(value, int | float):
            return f"must be a string, but reads as {str(value).lower()}; put it in quotes"
        case "too_long":
            return f"has {error['ctx']['actual_length']} entries; the maximum is {error['ctx']['max_length']}"
        case "int_type":
            return "must be a whole number, without quotes"
    return error["msg"].replace("Input should", "must").replace("a valid", "a")


def _list_valid_keys(location: list[int | str]) -> list[str]:
    model: type[BaseModel] = Config
    for segment in location:
        fields = {field.alias: field for field in model.model_fields.values()}
        if segment in fields:
            model = next(_iter_model_types(fields[str(segment)].annotation), model)
    return [str(field.alias) for field in model.model_fields.values()]


def _iter_model_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_model_types(argument)
