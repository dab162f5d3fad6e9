"""Writes the values that schemas allow as rules in llguidance's Lark syntax.

llguidance can compile a JSON schema itself, but then keys must come in the schema's order.
"""

from collections import defaultdict
from dataclasses import dataclass

from lorakit.text.grammars import scalars
from lorakit.text.grammars.lark import EMPTY_ARRAY, Layers
from lorakit.text.grammars.notation import Notation
from lorakit.text.grammars.objects import ObjectRules
from lorakit.text.grammars.values import Array, Object, Option, Scalar, Value, values_in

_Objects = dict[tuple[Object, Notation], ObjectRules]


@dataclass(frozen=True)
class JsonRules:
    names: list[str]  # of the rule for each schema
    layers: Layers  # the definitions

    def starting_with(self, start: str) -> Layers:
        """Whole grammars. `start` is an expression, which more definitions may follow."""
        lenient, tight = ([f"start: {start}\n{layer}" for layer in layers] for layers in self.layers)
        return Layers(lenient, tight)


def write_rules(roots: list[tuple[Value, Notation]]) -> JsonRules:
    return _Writer().run(roots)


class _Writer:
    def __init__(self) -> None:
        self._names: dict[tuple[Value, Notation], str] = {}
        self._pending: list[tuple[Value, Notation]] = []
        self._definitions: dict[str, str] = {}  # names by their bodies, so that equal ones are written once
        self._lines = [scalars.TERMINALS]
        self._objects: _Objects = {}
        self._tight_objects: _Objects = {}

    def run(self, roots: list[tuple[Value, Notation]]) -> JsonRules:
        self._lines += dict.fromkeys(notation.terminals for _, notation in roots)
        names = [self._name_of(root, notation) for root, notation in roots]
        while self._pending:
            value, notation = self._pending.pop()
            choices = " | ".join(self._choices(value, notation))
            self._lines.append(f"{self._names[value, notation]}: {choices}")
        values = [root for root, _ in roots]
        lenient = self._layers(self._objects, values)
        tight = self._layers(self._tight_objects, values)
        return JsonRules(names, Layers(lenient, tight))

    def _layers(self, rules_by_shape: _Objects, roots: list[Value]) -> list[str]:
        large: set[Option] = {shape for (shape, _), rules in rules_by_shape.items() if rules.needs_layers}
        may_split = not self._can_be_in_two(large, roots)
        objects = [rules.layers(may_split) for rules in rules_by_shape.values()]
        layers = []
        for index in range(max(map(len, objects), default=1)):
            own = [each[min(index, len(each) - 1)] for each in objects]
            layers.append("\n".join([*self._lines, *own]) + "\n")
        return layers

    def _name_of(self, value: Value, notation: Notation) -> str:
        if (value, notation) not in self._names:
            self._names[value, notation] = f"value_{len(self._names)}"
            self._pending.append((value, notation))
        return self._names[value, notation]

    def _define(self, prefix: str, body: str) -> str:
        if body not in self._definitions:
            self._definitions[body] = f"{prefix}_{len(self._definitions)}"
            self._lines.append(f"{self._definitions[body]}: {body}")
        return self._definitions[body]

    def _choices(self, value: Value, notation: Notation) -> list[str]:
        choices = []
        terminals = []
        for option in notation.options(value):
            if isinstance(option, Object):
                choices.append(self._object(option, notation))
            elif isinstance(option, Array):
                choices.append(self._array(option, notation.inner))
            elif terminal := notation.terminal_of(option, value):
                terminals.append(terminal)
            else:
                choices += self._constrained_scalar(option)
        choices = [notation.ended(choice) for choice in choices]
        if terminals:  # as one, since the lexer's work grows with their number
            choices.append(self._define("SCALAR", " | ".join(terminals)))
        return choices

    def _constrained_scalar(self, scalar: Scalar) -> list[str]:
        choices = [self._define("leaf", scalars.leaf_of(scalar))]
        if scientific := scalars.scientific_terminal_of(scalar):
            choices.append(self._define("SCIENTIFIC", scientific))
        return choices

    def _array(self, array: Array, inner: Notation) -> str:
        places = [*array.prefix, array.rest]
        most = array.max_items
        for index, value in enumerate(places):
            if not value.is_possible:
                most = index if most is None else min(most, index)
                break
        if most == 0:
            return EMPTY_ARRAY

        # Built from the end: first the items that repeat, then each one that has a place of its own.
        fixed = (array.prefix or [array.rest])[:most]
        items = ""
        if most is None or most > len(fixed):
            at_least = max(0, array.min_items - len(fixed))
            at_most = "" if most is None else most - len(fixed)
            items = f"(COMMA {self._name_of(array.rest, inner)}){{{at_least},{at_most}}}"
        for index in reversed(range(len(fixed))):
            comma = "COMMA " if index else ""
            optional = "?" if index >= max(1, array.min_items) else ""
            item = self._name_of(fixed[index], inner)
            items = self._define("items", f"({comma}{item} {items}){optional}")
        or_empty = "" if array.min_items else f" | {EMPTY_ARRAY}"
        return f"OPEN_ARRAY {items} CLOSE_ARRAY{or_empty}"

    def _object(self, shape: Object, notation: Notation) -> str:
        keys = {key: notation.listed_key(key) for key in shape.listed}
        members = {
            key: self._member(self._define("KEY", keys[key]), value, notation)
            for key, value in shape.listed.items()
            if value.is_possible
        }
        name = f"object_{len(self._objects)}"
        unlisted = self._unlisted_member(shape, list(keys.values()), notation)
        for is_tight, rules in ((False, self._objects), (True, self._tight_objects)):
            rules[shape, notation] = ObjectRules(name, shape, members, unlisted, notation, is_tight)
        return name

    def _unlisted_member(self, shape: Object, listed_keys: list[str], notation: Notation) -> str | None:
        if not shape.takes_unlisted:
            return None
        matching = {pattern: notation.key_matching(pattern) for pattern in shape.patterns}
        any_key = notation.any_key(shape)
        members = []
        for pattern, value in shape.patterns.items():
            if value.is_possible:
                key = self._other_key(f"{any_key} & ({matching[pattern]})", listed_keys)
                members.append(self._member(key, value, notation))
        if shape.additional.is_possible:
            key = self._other_key(any_key, [*listed_keys, *matching.values()])
            members.append(self._member(key, shape.additional, notation))
        return " | ".join(members)

    def _other_key(self, key: str, excluded_keys: list[str]) -> str:
        if excluded_keys:  # written out, since the lexer handles one flat list of strings far faster than names
            key += f" & ~({' | '.join(excluded_keys)})"
        return self._define("OTHER_KEY", key)

    def _member(self, key: str, value: Value, notation: Notation) -> str:
        return f"{key} {notation.punctuation.colon} {self._name_of(value, notation.inner)}"

    def _can_be_in_two(self, large_objects: set[Option], roots: list[Value]) -> bool:
        """If so, layers are unsound: one layer could accept the text as the first object, and another as the second."""
        leading_to_large = set(large_objects)
        if not leading_to_large:
            return False
        holders: dict[Option, list[Option]] = defaultdict(list)
        for value, _ in self._names:
            for holder in value.options:
                for inner in values_in(holder):
                    for option in inner.options:
                        holders[option].append(holder)
        pending = list(leading_to_large)
        while pending:
            found = set(holders[pending.pop()]) - leading_to_large
            leading_to_large |= found
            pending += found
        choices = [value.options for value, _ in self._names]
        choices.append([option for root in roots for option in root.options])
        return any(len(leading_to_large.intersection(options)) > 1 for options in choices)
