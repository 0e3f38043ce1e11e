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
Test = Callable[[Any], bool]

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


def _quick(node: Any, root: Any) -> Test:
    if isinstance(node, bool):
        return lambda _: node
    if not node.keys() <= _QUICK_KEYWORDS:
        return lambda _: False
    if "$ref" in node:
        return _quick(root["$defs"][node["$ref"].rpartition("/")[2]], root)
    if "enum" in node:
        return lambda value: value in node["enum"]
    if "anyOf" in node:
        options = [_quick(option, root) for option in node["anyOf"]]
        return lambda value: any(option(value) for option in options)
    names = node["type"] if isinstance(node["type"], list) else [node["type"]]
    types = tuple(kind for name in names for kind in _TYPES[name])
    matches = re.compile(node.get("pattern", "")).search
    item, other = (_quick(node.get(key, True), root) for key in ("items", "additionalProperties"))
    known = {key: _quick(child, root) for key, child in node.get("properties", {}).items()}
    required, fewest = set(node.get("required", ())), node.get("minItems", 0)

    def test(value: Any) -> bool:
        if not isinstance(value, types):
            return False
        if isinstance(value, str):
            return matches(value) is not None
        if isinstance(value, list):
            return len(value) >= fewest and all(map(item, value))
        if isinstance(value, dict):
            return required <= value.keys() and all(known.get(k, other)(v) for k, v in value.items())
        return bool in types or not isinstance(value, bool)

    return test


@functools.cache
def quick_test(name: str) -> Test:
    return _quick(schema(name), schema(name))


def _spelled(pointer: Pointer) -> str:
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in pointer)
    return text.lstrip(".") or "the top level"


def validate(document: Document, name: str, at: Pointer = ()) -> None:
    """Raise an error that names the line, unless the value `at` meets the schema."""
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
            raise document.error((*pointer, key), f"unknown key {key!r} in {_spelled(pointer)}{hint}")
    if error.validator == "required":
        lacking = next(key for key in rule["required"] if key not in value)
        raise document.error(pointer, f"{_spelled(pointer)} lacks {lacking!r}; add it")
    wanted = rule.get("title") or " or ".join(map(repr, rule.get("enum", ()))) or f"of type {rule.get('type')}"
    raise document.error(pointer, f"{_spelled(pointer)} must be {wanted}")
