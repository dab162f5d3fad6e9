"""Checks each keyword of a JSON schema, so that none is passed over or rounded in silence."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from lorakit.base.errors import RequestError, suggestion
from lorakit.text.grammars.compiler_checks import says_nothing_fits, schema_fault
from lorakit.text.grammars.key_patterns import key_matching

Schema = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_ONE_SCHEMA = ("additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_NAMED_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")

# Each keyword that is enforced, with the Python types that its value may have.
_ENFORCED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_ONE_SCHEMA, (dict, bool)),
    **dict.fromkeys(_SCHEMA_LISTS, (list,)),
    **dict.fromkeys(_NAMED_SCHEMAS, (dict,)),
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (int, float, bool)),  # a flag in draft 4
    **dict.fromkeys(("$ref", "format", "pattern"), (str,)),
    **dict.fromkeys(("enum", "required"), (list,)),
    "const": (type(None), bool, int, float, str, list, dict),
    "items": (dict, bool, list),
    "nullable": (bool,),  # OpenAPI's, which transformers' get_json_schema writes
    "type": (str, list),
}
# These rule out no value, so nothing is lost by passing over them.
_ANNOTATIONS = {
    "$comment",
    "$schema",
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
    "default",
    "deprecated",
    "description",
    "discriminator",
    "example",
    "examples",
    "readOnly",
    "title",
    "writeOnly",
}
# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53
_OUT_OF_REACH = 2**30


class SchemaError(RequestError):
    """Its message goes on from the name of the schema: "has the keyword ...", "cannot be enforced: ..."."""


def check_schema(root: dict[str, Any], strict: bool) -> None:
    """Refuse a keyword that cannot be enforced or, if not `strict`, delete it. Changes `root` in place."""
    pending: list[tuple[str, object]] = [("#", root)]
    seen: dict[int, dict[str, Any]] = {}
    while pending:
        path, schema = pending.pop()
        if isinstance(schema, bool) or id(schema) in seen:
            continue
        if not isinstance(schema, dict):
            raise SchemaError(f"has a value at {path[:200]} that is not a schema. Use a JSON object.")
        seen[id(schema)] = schema
        _check_tuple(path, schema)
        for keyword, value in list(schema.items()):
            try:
                _check_keyword(path, keyword, value)
                pending += _subschemas(root, path, keyword, value)
            except SchemaError:
                # Without its patterns, additionalProperties would forbid keys that the schema allows.
                if strict or keyword == "patternProperties":
                    raise
                del schema[keyword]


def resolve(root: object, reference: str) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise SchemaError(f"has the $ref {reference[:200]!r}. Only pointers such as '#/$defs/name' work.")
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        raise SchemaError(f"has the $ref {reference[:200]!r}, which points at nothing.") from None
    return target


def _check_keyword(path: str, keyword: str, value: Any) -> None:
    # Below the root, an $id changes what references mean. x-guidance is meant to set llguidance's own options.
    is_note = keyword.startswith("x-") and keyword != "x-guidance"
    if keyword in _ANNOTATIONS or is_note or (keyword == "$id" and path == "#"):
        return
    place = path[:200]
    if keyword not in _ENFORCED:
        hint = suggestion(keyword, _ENFORCED) or " Leave it out."
        raise SchemaError(f"has the keyword {keyword[:80]!r} at {place}, which cannot be enforced.{hint}")
    if not _is_well_formed(keyword, value):
        raise SchemaError(f"has an invalid value for {keyword} at {place}: {str(value)[:80]}.")
    if keyword in (*BOUNDS, "const", "enum", "multipleOf") and _has_inexact_number(value):
        raise SchemaError(f"has a number beyond 2**53 in {keyword} at {place}. Use a smaller one.")
    if fault := _value_fault(keyword, value):
        raise SchemaError(f"cannot be enforced at {place}: {fault}.")


def _is_well_formed(keyword: str, value: Any) -> bool:
    if type(value) not in _ENFORCED[keyword]:
        return False
    if keyword in _COUNTS:
        return bool(value >= 0)
    if keyword == "multipleOf":
        return bool(value != 0)
    if keyword == "required":
        return all(isinstance(key, str) for key in value)
    return True


def _value_fault(keyword: str, value: Any) -> str:
    if keyword == "type":
        names = value if isinstance(value, list) else [value]
        return next((f"Invalid type: {str(name)[:80]}" for name in names if name not in TYPES), "")
    if keyword in ("format", "pattern"):
        return _string_fault(keyword, value)
    if keyword == "patternProperties":
        return next(filter(None, map(_key_pattern_fault, value)), "")
    return ""


def _key_pattern_fault(pattern: str) -> str:
    if fault := _string_fault("pattern", pattern):
        return fault
    try:
        key_matching(pattern)
    except ValueError as error:
        return str(error)
    return ""


@lru_cache(maxsize=256)
def _string_fault(keyword: str, value: str) -> str:
    fault = schema_fault({"type": "string", keyword: value})
    return "" if says_nothing_fits(fault) else fault


def _check_tuple(path: str, schema: dict[str, Any]) -> None:
    """Each draft of JSON Schema reads its own way to write a tuple, and ignores the other."""
    items_is_list = isinstance(schema.get("items"), list)
    if "prefixItems" in schema and ("additionalItems" in schema or items_is_list):
        raise SchemaError(f"mixes two ways to write a tuple at {path[:200]}. Use prefixItems, and items for the rest.")
    if "additionalItems" in schema and not items_is_list:
        raise SchemaError(f"has additionalItems at {path[:200]}, which needs a list in items. Leave it out.")


def _has_inexact_number(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_inexact_number, value.values()))
    if isinstance(value, list):
        return any(map(_has_inexact_number, value))
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT


def _subschemas(root: object, path: str, keyword: str, value: Any) -> Iterator[tuple[str, object]]:
    if keyword == "$ref":  # it may point anywhere, even into an annotation
        yield value, resolve(root, value)
    elif keyword in _NAMED_SCHEMAS:
        for key, schema in value.items():
            yield f"{path}/{keyword}/{key}", schema
    elif keyword in (*_SCHEMA_LISTS, "items") and isinstance(value, list):
        for index, schema in enumerate(value):
            yield f"{path}/{keyword}/{index}", schema
    elif keyword in (*_ONE_SCHEMA, "items"):
        yield f"{path}/{keyword}", value


def keyword_values(schemas: Iterable[dict[str, Any]], keyword: str) -> list[Any]:
    return [schema[keyword] for schema in schemas if keyword in schema]


def upper_limit(schemas: Iterable[dict[str, Any]], keyword: str) -> int | None:
    """None too for a count that no answer could reach, such as the largest integer of another language."""
    return min((count for count in keyword_values(schemas, keyword) if count < _OUT_OF_REACH), default=None)
