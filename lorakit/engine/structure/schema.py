"""Refuses the parts of a JSON schema that the grammar compiler would pass over, or round, in silence."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from lorakit.errors import RequestError, suggestion

_HOLD_SCHEMAS = {"additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"}
_HOLD_NAMED_SCHEMAS = {"$defs", "definitions", "patternProperties", "properties"}
_HOLD_NUMBERS = {"const", "enum", "exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf"}
_ENFORCED = {
    *(*_HOLD_SCHEMAS, *_HOLD_NAMED_SCHEMAS, *_HOLD_NUMBERS, "$ref", "format", "pattern", "required", "type"),
    *("maxItems", "maxLength", "maxProperties", "minItems", "minLength", "minProperties"),
}
# These rule out no value, so nothing is lost by passing over them.
_ANNOTATIONS = {
    *("$comment", "$schema", "contentEncoding", "contentMediaType", "default", "deprecated", "description"),
    *("discriminator", "example", "examples", "readOnly", "title", "writeOnly"),
}
# The compiler holds numbers as doubles.
_LARGEST_EXACT = 2**53
# Bounded, or a model that would rather not go on pads its answer until max_tokens.
_OPTIONS = {"whitespace_pattern": r"( |\r?\n[ \t]{0,40})"}


def schema_rule(name: str, text: str) -> str:
    """The schema, checked, as an expression of llguidance's Lark syntax."""
    root = json.loads(text)
    pending: list[tuple[str, Any]] = [("#", root)]
    seen = set()
    while pending:
        path, schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            for keyword, value in schema.items():
                _check_keyword(name, path, keyword, value)
                pending += [_follow(name, root, value)] if keyword == "$ref" else _parts(path, keyword, value)
    return "%json " + json.dumps(root | {"x-guidance": _OPTIONS})


def _check_keyword(name: str, path: str, keyword: str, value: object) -> None:
    # Below the root, an $id changes what references mean. x-guidance would set the compiler's own options.
    is_note = keyword.startswith("x-") and keyword != "x-guidance"
    if not (keyword in _ENFORCED or keyword in _ANNOTATIONS or is_note or (keyword, path) == ("$id", "#")):
        hint = suggestion(keyword, _ENFORCED) or " Leave it out."
        raise RequestError(f"{name} has the keyword {keyword[:80]!r} at {path[:200]}, which cannot be enforced.{hint}")
    if keyword in _HOLD_NUMBERS and _has_inexact_number(value):
        raise RequestError(f"{name} has a number beyond 2**53 in {keyword} at {path[:200]}. Use a smaller one.")


def _has_inexact_number(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT


def _parts(path: str, keyword: str, value: object) -> Iterator[tuple[str, object]]:
    if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
        yield from ((f"{path}/{keyword}/{key}", part) for key, part in value.items())
    elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
        yield from ((f"{path}/{keyword}/{index}", part) for index, part in enumerate(value))
    elif keyword in _HOLD_SCHEMAS:
        yield f"{path}/{keyword}", value


def _follow(name: str, root: object, reference: object) -> tuple[str, object]:
    """A reference may point anywhere in the schema, and what it points at must be checked too."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise RequestError(f"{name} has the $ref {str(reference)[:200]!r}. Only pointers such as '#/$defs/name' work.")
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise RequestError(f"{name} has the $ref {reference[:200]!r}, which points at nothing.") from None
    return reference, target
