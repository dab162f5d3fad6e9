"""Refuses the parts of a JSON schema that the grammar compiler would pass over, or round, in silence."""

import json
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from lorakit.base.errors import RequestError, suggestion

_HOLD_SCHEMAS = {"additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"}
_HOLD_NAMED_SCHEMAS = {"$defs", "definitions", "patternProperties", "properties"}
_BOUNDS = {"exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum"}
_HOLD_NUMBERS = {*_BOUNDS, "const", "enum", "multipleOf"}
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
    seen: dict[int, dict[str, Any]] = {}
    while pending:
        path, schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen[id(schema)] = schema
            _check_tuple(name, path, schema)
            for keyword, value in schema.items():
                _check_keyword(name, path, keyword, value)
                pending += [_follow(name, root, value)] if keyword == "$ref" else _parts(path, keyword, value)
    _tighten_open_bounds(list(seen.values()))
    return "%json " + json.dumps(root | {"x-guidance": _OPTIONS})


def _check_keyword(name: str, path: str, keyword: str, value: object) -> None:
    # Below the root, an $id changes what references mean. x-guidance would set the compiler's own options.
    is_note = keyword.startswith("x-") and keyword != "x-guidance"
    if not (keyword in _ENFORCED or keyword in _ANNOTATIONS or is_note or (keyword, path) == ("$id", "#")):
        hint = suggestion(keyword, _ENFORCED) or " Leave it out."
        raise RequestError(f"{name} has the keyword {keyword[:80]!r} at {path[:200]}, which cannot be enforced.{hint}")
    if keyword in _HOLD_NUMBERS and _has_inexact_number(value):
        raise RequestError(f"{name} has a number beyond 2**53 in {keyword} at {path[:200]}. Use a smaller one.")


def _check_tuple(name: str, path: str, schema: dict[str, Any]) -> None:
    """The compiler reads one draft's spelling of a tuple, and drops the other's."""
    if "prefixItems" in schema and ("additionalItems" in schema or isinstance(schema.get("items"), list)):
        raise RequestError(
            f"{name} mixes two ways to write a tuple at {path[:200]}. Use prefixItems, and items for the rest."
        )
    if "additionalItems" in schema and not isinstance(schema.get("items"), list):
        raise RequestError(f"{name} has additionalItems at {path[:200]}, which needs a list in items. Leave it out.")


def _tighten_open_bounds(schemas: list[dict[str, Any]]) -> None:
    """llguidance 1.9 lets 0 into (0, 0.5]: a whole open bound leaks if the other is less than 1 away. Move it inwards.

    The other may be anywhere, since allOf and $ref bring bounds together.
    """
    bounds = [schema[keyword] for schema in schemas for keyword in _BOUNDS & schema.keys()]
    fractions = [bound for bound in bounds if isinstance(bound, float) and not bound.is_integer()]
    for keyword, inwards, to_whole in (("exclusiveMinimum", 1, math.floor), ("exclusiveMaximum", -1, math.ceil)):
        leaking = set(map(to_whole, fractions))
        for schema in schemas:
            if type(bound := schema.get(keyword)) in (int, float) and bound in leaking:
                schema[keyword] += inwards * max(1e-9, math.ulp(schema[keyword]))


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
