"""Validates a document against one of the published schemas.

jsonschema takes longer to import than a warm `check` takes to run. So a quick pass over the few keywords
that our schemas use accepts valid documents, and jsonschema judges and explains the rest.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any

from kbuild.errors import did_you_mean
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.spans import Pointer

SCHEMA_DIR = os.path.join(os.path.dirname(__file__), "schemas")
Predicate = Callable[[Any], bool]

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
}
_QUICK_KEYWORDS = {
    *("$schema", "$defs", "$ref", "title", "description", "type", "enum", "pattern", "anyOf"),
    *("items", "minItems", "properties", "required", "additionalProperties"),
}


@functools.cache
def schema(name: str) -> Any:
    with open(os.path.join(SCHEMA_DIR, f"{name}.json"), "rb") as stream:
        return json.load(stream)


def _compile_schema(node: Any, root: Any) -> Predicate:
    """Returns a predicate for a schema node. If the node has an unsupported keyword, it rejects everything."""
    if isinstance(node, bool):
        return lambda _: node
    if not node.keys() <= _QUICK_KEYWORDS:
        return lambda _: False
    if "$ref" in node:
        return _compile_schema(root["$defs"][node["$ref"].rpartition("/")[2]], root)
    if "enum" in node:
        return lambda value: value in node["enum"]
    if "anyOf" in node:
        options = [_compile_schema(option, root) for option in node["anyOf"]]
        return lambda value: any(option(value) for option in options)
    type_names = node["type"] if isinstance(node["type"], list) else [node["type"]]
    types = tuple(python_type for name in type_names for python_type in _TYPES[name])
    matches = re.compile(node.get("pattern", "")).search
    item_test = _compile_schema(node.get("items", True), root)
    additional_test = _compile_schema(node.get("additionalProperties", True), root)
    property_tests = {key: _compile_schema(child, root) for key, child in node.get("properties", {}).items()}
    required_keys = set(node.get("required", ()))
    min_items = node.get("minItems", 0)

    def test(value: Any) -> bool:
        if not isinstance(value, types):
            return False
        if isinstance(value, str):
            return matches(value) is not None
        if isinstance(value, list):
            return len(value) >= min_items and all(map(item_test, value))
        if isinstance(value, dict):
            if not required_keys <= value.keys():
                return False
            return all(property_tests.get(key, additional_test)(child) for key, child in value.items())
        # Python's bool is an int, but JSON's booleans are not numbers.
        return bool in types or not isinstance(value, bool)

    return test


@functools.cache
def quick_test(name: str) -> Predicate:
    """Returns a fast predicate for the named schema. It may reject valid data, but never accepts invalid data."""
    return _compile_schema(schema(name), schema(name))


def _format_pointer(pointer: Pointer) -> str:
    """Formats a pointer for a message, as in `kernels[0].name`."""
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in pointer)
    return text.lstrip(".") or "the top level"


def validate(document: Document, name: str, at: Pointer = ()) -> None:
    """Raises an error that names the line, unless the value that `at` points to meets the named schema."""
    data = document.data
    for key in at:
        data = data[key]
    if quick_test(name)(data):
        return
    import jsonschema

    error = jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(schema(name)).iter_errors(data))
    if error is None:
        return
    pointer: Pointer = (*at, *error.absolute_path)
    rule: Any = error.schema
    value: Any = error.instance
    if "properties" in rule and isinstance(value, dict) and rule.get("additionalProperties") is False:
        # A misspelt key is the likelier cause of a missing one, so it goes first.
        for key in value.keys() - rule["properties"].keys():
            hint = did_you_mean(key, rule["properties"]) or f"; the keys are {', '.join(rule['properties'])}"
            raise document.error((*pointer, key), f"unknown key {key!r} in {_format_pointer(pointer)}{hint}")
    if error.validator == "required":
        missing_key = next(key for key in rule["required"] if key not in value)
        raise document.error(pointer, f"{_format_pointer(pointer)} lacks {missing_key!r}; add it")
    expectation = rule.get("title") or " or ".join(map(repr, rule.get("enum", ()))) or f"of type {rule.get('type')}"
    raise document.error(pointer, f"{_format_pointer(pointer)} must be {expectation}")
