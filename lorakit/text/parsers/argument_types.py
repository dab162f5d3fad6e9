"""Which types a tool's schema gives each argument, for syntaxes in which 7 and "7" look alike.

A schema that is not strict has not been checked, so nothing here counts on its shape.
"""

import json
from contextlib import suppress
from typing import Any

from lorakit.text.grammars.schema import TYPES, SchemaError, resolve

Types = frozenset[str]

_ANY: Types = frozenset(TYPES)
_BY_FIRST_CHARACTER = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}
_DEEPEST = 64  # a chain of references could be deeper than Python's stack


def type_of(json_text: str) -> str:
    if json_text[0] in _BY_FIRST_CHARACTER:
        return _BY_FIRST_CHARACTER[json_text[0]]
    return "integer" if json_text.lstrip("-").isdigit() else "number"


class ArgumentTypes:
    def __init__(self, schema: str) -> None:
        self._root = json.loads(schema)
        self._known: dict[tuple[int, str | None], Types] = {}

    def of(self, key: str) -> Types:
        return self._types(self._root, key, depth=0) or _ANY

    def _types(self, schema: Any, key: str | None, depth: int) -> Types:
        """Of the member `key` of what `schema` allows, or with None, of that value itself."""
        if schema is False:
            return frozenset()
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return _ANY
        if (id(schema), key) not in self._known:
            self._known[id(schema), key] = _ANY  # for a reference back to it
            self._known[id(schema), key] = self._combined_types(schema, key, depth + 1)
        return self._known[id(schema), key]

    def _combined_types(self, schema: dict[str, Any], key: str | None, depth: int) -> Types:
        types = _own_types(schema)
        if key is not None:
            types = self._types(_member_schema(schema, key), None, depth)
        for part in [*_as_list(schema.get("allOf")), self._referred_to(schema)]:
            types &= self._types(part, key, depth)
        for keyword in ("anyOf", "oneOf"):
            if branches := _as_list(schema.get(keyword)):
                types &= frozenset().union(*(self._types(branch, key, depth) for branch in branches))
        if key is None and schema.get("nullable"):
            types |= {"null"}
        return types

    def _referred_to(self, schema: dict[str, Any]) -> Any:
        if isinstance(schema.get("$ref"), str):
            with suppress(SchemaError):
                return resolve(self._root, schema["$ref"])
        return True


def _member_schema(schema: dict[str, Any], key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    others = schema.get("additionalProperties", True)
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict):  # a stranger's pattern is not run here, so any may apply
        return schema.setdefault("x-unlisted", {"anyOf": [others, *patterns.values()]})
    return others


def _own_types(schema: dict[str, Any]) -> Types:
    declared = schema.get("type")
    names = [declared] if isinstance(declared, str) else _as_list(declared)
    types = frozenset(name for name in _ANY if name in names) or _ANY
    if "number" in types:
        types |= {"integer"}
    literals = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    if literals:
        listed = {type_of(json.dumps(each)) for each in literals}
        if listed & {"integer", "number"}:  # 1.0 and 1 are the same number
            listed |= {"integer", "number"}
        types &= listed
    return types


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
