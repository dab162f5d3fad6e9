"""Reduces a checked JSON schema to the values that it allows.

$ref, allOf, anyOf, oneOf, enum and const are worked out here. What is left is a graph of `Value`s.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any

from lorakit.text.grammars.compiler_checks import says_nothing_fits, schema_fault
from lorakit.text.grammars.schema import BOUNDS, TYPES, Schema, SchemaError, keyword_values, resolve, upper_limit
from lorakit.text.grammars.values import Array, Object, Option, Scalar, Value

_SCALAR_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": (*BOUNDS, "multipleOf"),
    "number": (*BOUNDS, "multipleOf"),
    "boolean": (),
    "null": (),
}
_NULL = {"type": "null"}


@dataclass(frozen=True)
class _Case:
    """One way through a schema's anyOf and oneOf: the schemas whose own keywords all apply."""

    schemas: tuple[dict[str, Any], ...] = ()
    one_of_branches: tuple[tuple[int, int], ...] = ()  # the identity of each oneOf on the way, and the branch taken

    def joined(self, other: _Case) -> _Case:
        return _Case(self.schemas + other.schemas, self.one_of_branches + other.one_of_branches)

    def rivals(self, other: _Case) -> bool:
        """Whether a oneOf forbids a value to fit both."""
        taken = dict(self.one_of_branches)
        return any(taken.get(one_of, branch) != branch for one_of, branch in other.one_of_branches)


def allowed_values(root: dict[str, Any], strict: bool) -> Value:
    """Only possible options are left in the graph. If not `strict`, oneOf counts as anyOf."""
    return _Reducer(root, strict).run()


class _Reducer:
    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._values: dict[frozenset[int], Value] = {}  # by the identities of the schemas that apply to it
        self._pending: list[tuple[Value, list[Schema]]] = []
        self._rivals: list[tuple[list[Option], list[Option]]] = []
        self._literal_schemas: dict[str, dict[str, Any]] = {}
        self._scalar_fault = cache(lambda text: schema_fault(json.loads(text)))
        self._last_fault = "no value fits"

    def run(self) -> Value:
        top = self._value_of([self._root])
        while self._pending:  # a loop, since references can chain deeper than Python's stack
            self._fill(*self._pending.pop())
        self._prune()
        if not top.is_possible:
            raise SchemaError(f"cannot be enforced: {self._last_fault}.")
        for options, others in self._rivals:
            if not self._are_disjoint(options, others, frozenset()):
                raise SchemaError("cannot be enforced: the branches of a oneOf may overlap. Use anyOf.")
        return top

    def _value_of(self, schemas: Iterable[Schema]) -> Value:
        """The value that fits all these schemas. Its options are filled in later."""
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        key = frozenset(distinct)
        if key not in self._values:
            self._values[key] = Value(is_anything=not distinct)
            self._pending.append((self._values[key], list(distinct.values())))
        return self._values[key]

    def _fill(self, value: Value, schemas: list[Schema]) -> None:
        in_one_of = []
        for case in self._cases_of_all(schemas, frozenset()):
            options = list(self._options(case.schemas))
            value.options += options
            if options and case.one_of_branches:
                in_one_of.append((case, options))
        for (case, options), (other_case, others) in combinations(in_one_of, 2):
            if case.rivals(other_case):
                self._rivals.append((options, others))

    def _cases_of_all(self, schemas: Iterable[Schema], entered: frozenset[int]) -> list[_Case]:
        cases = [_Case()]
        for schema in schemas:
            cases = _product(cases, self._cases(schema, entered))
        return cases

    def _cases(self, schema: Schema, entered: frozenset[int]) -> list[_Case]:
        if isinstance(schema, bool):
            return [_Case()] if schema else []
        if id(schema) in entered:  # a reference to itself, with no array or object in between, adds no value
            return []
        entered |= {id(schema)}

        also = list(schema.get("allOf", ()))
        if "$ref" in schema:
            also.append(resolve(self._root, schema["$ref"]))
        cases = _product([_Case((schema,))], self._cases_of_all(also, entered))

        if "anyOf" in schema:
            branches = [case for branch in schema["anyOf"] for case in self._cases(branch, entered)]
            cases = _product(cases, branches)
        if "oneOf" in schema:
            cases = _product(cases, self._one_of_cases(schema["oneOf"], entered))
        for literals in _literal_lists(schema):
            cases = _product(cases, self._literal_cases(literals))
        if schema.get("nullable"):
            cases.append(_Case((_NULL,)))
        return cases

    def _one_of_cases(self, branches: list[Schema], entered: frozenset[int]) -> list[_Case]:
        # A long list of labelled constants is common, and comparing each pair of them would be slow.
        needs_check = self._strict and not _are_distinct_constants(branches)
        cases = []
        for index, branch in enumerate(branches):
            taken = _Case(one_of_branches=((id(branches), index),) if needs_check else ())
            cases += _product([taken], self._cases(branch, entered))
        return cases

    def _literal_cases(self, literals: list[Any]) -> list[_Case]:
        """One case for all the scalars, which `_scalar` picks out, and one for each array or object."""
        containers = [each for each in literals if isinstance(each, list | dict)]
        cases = [_Case((self._schema_of_container(each),)) for each in containers]
        if len(containers) < len(literals):
            cases.append(_Case(({"type": list(_SCALAR_KEYWORDS)},)))
        return cases

    def _schema_of_container(self, literal: list[Any] | dict[str, Any]) -> dict[str, Any]:
        schema: dict[str, Any]
        if isinstance(literal, list):
            items = [{"const": item} for item in literal]
            schema = {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        else:
            members = {key: {"const": member} for key, member in literal.items()}
            schema = {"type": "object", "properties": members, "required": list(members)}
            schema["additionalProperties"] = False
        # Kept, since values are known by the identities of their schemas.
        return self._literal_schemas.setdefault(json.dumps(literal), schema)

    def _options(self, schemas: tuple[dict[str, Any], ...]) -> Iterator[Option]:
        for name in _common_types(schemas):
            if name == "object":
                yield self._object(schemas)
            elif name == "array":
                yield self._array(schemas)
            elif scalar := self._scalar(name, schemas):
                yield scalar

    def _scalar(self, type_name: str, schemas: tuple[dict[str, Any], ...]) -> Scalar | None:
        scalar = Scalar(type_name, None, [])
        for schema in schemas:
            for literals in _literal_lists(schema):
                of_type = [each for each in literals if _has_type(each, type_name)]
                scalar.literals = _common_literals(scalar.literals, of_type)
            keywords = {name: schema[name] for name in _SCALAR_KEYWORDS[type_name] if name in schema}
            if upper_limit([keywords], "maxLength") is None:
                keywords.pop("maxLength", None)
            if keywords:
                scalar.constraints.append(keywords)
        return scalar if self._has_a_value(scalar) else None

    def _has_a_value(self, scalar: Scalar) -> bool:
        if scalar.literals == []:
            return False
        if not scalar.constraints:
            return True
        fault = self._scalar_fault(json.dumps(scalar.as_schema()))
        if fault and not says_nothing_fits(fault):
            raise SchemaError(f"cannot be enforced: {fault}.")
        self._last_fault = fault or self._last_fault
        return not fault

    def _array(self, schemas: tuple[dict[str, Any], ...]) -> Array:
        tuples = [_prefix_and_rest(schema) for schema in schemas]
        length = max((len(prefix) for prefix, _ in tuples), default=0)
        padded = [prefix + [rest] * (length - len(prefix)) for prefix, rest in tuples]
        return Array(
            prefix=[self._value_of(place) for place in zip(*padded, strict=True)],
            rest=self._value_of(rest for _, rest in tuples),
            min_items=max(keyword_values(schemas, "minItems"), default=0),
            max_items=upper_limit(schemas, "maxItems"),
        )

    def _object(self, schemas: tuple[dict[str, Any], ...]) -> Object:
        required = _keys_under(schemas, "required")
        listed = _keys_under(schemas, "properties") | required
        patterns = _keys_under(schemas, "patternProperties")
        for first, second in combinations(patterns, 2):
            if self._has_a_value(Scalar("string", None, [{"pattern": first}, {"pattern": second}])):
                raise SchemaError(
                    f"cannot be enforced: the patternProperties {first[:80]!r} and {second[:80]!r} may match one key."
                )
        additional = keyword_values(schemas, "additionalProperties")
        return Object(
            listed={key: self._value_of(self._schemas_of_key(key, schemas)) for key in listed},
            required=[key for key in listed if key in required],
            patterns={pattern: self._value_of(_schemas_of_pattern(pattern, schemas)) for pattern in patterns},
            additional=self._value_of(additional),
            min_properties=max(keyword_values(schemas, "minProperties"), default=0),
            max_properties=upper_limit(schemas, "maxProperties"),
        )

    def _schemas_of_key(self, key: str, schemas: tuple[dict[str, Any], ...]) -> Iterator[Schema]:
        for schema in schemas:
            own = [schema["properties"][key]] if key in schema.get("properties", ()) else []
            for pattern, subschema in schema.get("patternProperties", {}).items():
                if self._has_a_value(Scalar("string", [key], [{"pattern": pattern}])):
                    own.append(subschema)
            yield from own or [schema.get("additionalProperties", True)]

    def _prune(self) -> None:
        """Drop the options that no finite JSON fits. The model would enter one, and then have no way on."""
        unproven = list(reversed(self._values.values()))  # parts were made after their wholes
        while True:
            for value in unproven:
                value.is_possible = any(map(_is_possible, value.options))
            if not any(value.is_possible for value in unproven):
                break
            unproven = [value for value in unproven if not value.is_possible]
        for value in self._values.values():
            value.options = list(filter(_is_possible, value.options))

    def _are_disjoint(self, options: list[Option], others: list[Option], entered: frozenset[Object]) -> bool:
        """Whether plainly no JSON fits both: by its type, by its value, or by the value of a required key."""
        return all(self._exclude_each_other(one, other, entered) for one in options for other in others)

    def _exclude_each_other(self, one: Option, other: Option, entered: frozenset[Object]) -> bool:
        if isinstance(one, Scalar) and isinstance(other, Scalar):
            types = _common_types(({"type": one.type}, {"type": other.type}))
            literals = _common_literals(one.literals, other.literals)
            constraints = one.constraints + other.constraints
            return not any(self._has_a_value(Scalar(name, literals, constraints)) for name in types)
        if isinstance(one, Object) and isinstance(other, Object) and one not in entered:
            return any(
                self._are_disjoint(_options_at(one, key), _options_at(other, key), entered | {one})
                for key in (*one.required, *other.required)
            )
        return type(one) is not type(other)


def _product(cases: list[_Case], others: list[_Case]) -> list[_Case]:
    return [case.joined(other) for case in cases for other in others]


def _keys_under(schemas: Iterable[dict[str, Any]], keyword: str) -> dict[str, None]:
    """As a set that keeps their order."""
    return dict.fromkeys(key for keys in keyword_values(schemas, keyword) for key in keys)


def _common_types(schemas: Iterable[dict[str, Any]]) -> list[str]:
    common = set(TYPES)
    for given in keyword_values(schemas, "type"):
        names = {given} if isinstance(given, str) else set(given)
        if "number" in names:
            names.add("integer")
        common &= names
    if "number" in common:
        common.remove("integer")
    return [name for name in TYPES if name in common]


def _literal_lists(schema: dict[str, Any]) -> Iterator[list[Any]]:
    if "enum" in schema:
        yield schema["enum"]
    if "const" in schema:
        yield [schema["const"]]


def _common_literals(literals: list[Any] | None, others: list[Any] | None) -> list[Any] | None:
    """None stands for any value."""
    if literals is None:
        return others
    if others is None:
        return literals
    allowed = set(others)
    return [each for each in literals if each in allowed]


def _has_type(literal: object, type_name: str) -> bool:
    match literal:
        case None:
            return type_name == "null"
        case bool():
            return type_name == "boolean"
        case str():
            return type_name == "string"
        case int() | float():
            return type_name == "number" or (type_name == "integer" and literal == int(literal))
    return False


def _are_distinct_constants(branches: list[Schema]) -> bool:
    constants = set()
    for branch in branches:
        match branch:
            case {"nullable": True}:
                return False
            case {"const": str() | int() as constant}:
                constants.add(constant)
    return len(constants) == len(branches)


def _prefix_and_rest(schema: dict[str, Any]) -> tuple[list[Schema], Schema]:
    items = schema.get("items", True)
    if isinstance(items, list):  # before draft 2020-12
        return items, schema.get("additionalItems", True)
    return schema.get("prefixItems", []), items


def _schemas_of_pattern(pattern: str, schemas: tuple[dict[str, Any], ...]) -> Iterator[Schema]:
    for schema in schemas:
        otherwise = schema.get("additionalProperties", True)
        yield schema.get("patternProperties", {}).get(pattern, otherwise)


def _options_at(holder: Object, key: str) -> list[Option]:
    """At least all that the key's value may be."""
    if key in holder.listed:
        return holder.listed[key].options
    unlisted = [holder.additional, *holder.patterns.values()]
    return [option for value in unlisted for option in value.options]


def _is_possible(option: Option) -> bool:
    if isinstance(option, Array):
        needed = [*option.prefix, option.rest][: option.min_items]
        has_room = option.max_items is None or option.min_items <= option.max_items
        return has_room and all(value.is_possible for value in needed)
    if isinstance(option, Object):
        fewest = max(option.min_properties, len(option.required))
        if option.max_properties is not None and fewest > option.max_properties:
            return False
        usable_keys = sum(value.is_possible for value in option.listed.values())
        has_enough = option.takes_unlisted or fewest <= usable_keys
        return has_enough and all(option.listed[key].is_possible for key in option.required)
    return True
