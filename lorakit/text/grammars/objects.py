"""Rules for a JSON object whose keys come in any order.

llguidance's parametric rules carry a state of 64 bits from one member to the next. It holds a few counters, and a bit
for each listed key that has been written. An object with more keys than bits is handled in one of three ways:

- If the required keys fit, the other keys go without a bit, and so may be repeated.
- If not, the keys are shared out among layers: whole grammars that run side by side, and must all allow a token.
- If there are too many even for that, lenient rules only count the required keys, and `grammar.py` checks the finished
  object for repeats. Tight rules must always lead to a valid answer, so they take those keys in the schema's order.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from lorakit.text.grammars.lark import UNTRACKED_OBJECT
from lorakit.text.grammars.notation import Notation
from lorakit.text.grammars.scalars import has_one_spelling
from lorakit.text.grammars.values import Object

_STATE_BITS = 64
# llguidance 1.9 takes a rule of one name and no condition for an alias, and loses its change of state.
_ALWAYS = " %if ge(_, 0)"


@dataclass(frozen=True)
class _Counter:
    """Some bits of the state, which count from 0 to `limit`. A condition of "" always holds."""

    start: int
    limit: int

    @property
    def stop(self) -> int:
        return self.start + self.limit.bit_length()

    def increment(self) -> str:
        return f"incr([{self.start}:{self.stop}])" if self.limit else "_"

    def compare(self, relation: str, count: int) -> str:
        return f"{relation}([{self.start}:{self.stop}], {count})" if self.limit else ""

    def has_room(self) -> str:
        return self.compare("lt", self.limit)

    def is_full(self) -> str:
        return self.compare("ge", self.limit)


@dataclass(frozen=True)
class _Tracking:
    """When a key may be written, and how that changes the state."""

    condition: str = ""
    update: str = "_"


class ObjectRules:
    """`members` has an expression for each listed key with its value, and `unlisted` one for any other member."""

    def __init__(
        self,
        name: str,
        shape: Object,
        members: Mapping[str, str],
        unlisted: str | None,
        notation: Notation,
        is_tight: bool,
    ) -> None:
        self._name = name
        self._punctuation = notation.punctuation
        self._is_json = notation.is_json
        self._is_tight = is_tight
        self._members = members
        self._unlisted = unlisted
        self._required = dict.fromkeys(shape.required)
        self._optional = [key for key in members if key not in self._required]

        # Extras are the members that are not required.
        self._fewest_extras = max(0, shape.min_properties - len(self._required))
        self._most_extras = None if unlisted else len(self._optional)
        self._has_maximum = shape.max_properties is not None
        if shape.max_properties is not None:
            room = shape.max_properties - len(self._required)
            self._most_extras = room if unlisted else min(room, len(self._optional))
        counts_extras = self._has_maximum or self._fewest_extras > 0
        self._allows_repeats = shape.additional.is_possible and not counts_extras

        # Strays are unlisted or repeated keys that come while a required key is missing. Tight rules bar them with a
        # bit: a model that has not been told the required keys would make up others for ever.
        bars_strays = is_tight and bool(unlisted and self._required)
        self._required_count = _Counter(0, len(self._required))
        self._extra_count = _Counter(self._required_count.stop, self._most_extras or self._fewest_extras)
        self._stray_bar = _Counter(self._extra_count.stop, 1 if bars_strays else 0)
        self._key_bits = range(self._stray_bar.stop, _STATE_BITS)

        # Members that need no counting are parsed as one run. One by one, each would cost more than the last.
        self._takes_runs = bool(unlisted) and not counts_extras

    @property
    def needs_layers(self) -> bool:
        return len(self._required) > len(self._key_bits)

    def layers(self, may_split: bool) -> list[str]:
        """The rules for each layer. Nearly every object has one."""
        if not self.needs_layers:
            keys = [*self._required, *self._optional][: len(self._key_bits)]
            repeatable = keys if self._allows_repeats else []
            return [self._rules(self._by_bits(keys), repeatable)]
        if may_split and not self._has_maximum and (trackings := self._split()):
            return [self._rules(tracking, repeatable=[]) for tracking in trackings]
        # The check for repeats reads JSON.
        if not self._is_tight and self._is_json:
            return [self._rules({}, repeatable=[], is_checked=True)]
        in_order = {}
        for place, key in enumerate(self._required):
            in_order[key] = _Tracking(self._required_count.compare("eq", place))
        return [self._rules(in_order, repeatable=[])]

    def _by_bits(self, keys: list[str]) -> dict[str, _Tracking]:
        return {
            key: _Tracking(f"bit_clear({bit})", f"set_bit({bit})")
            for key, bit in zip(keys, self._key_bits, strict=False)
        }

    def _split(self) -> list[dict[str, _Tracking]] | None:
        """A layer for each group of keys, which lets none of them come twice, and one that counts each group.

        Without that last one, the model could start a key whose every ending has been used, and be left with no token.
        """
        groups = _prefix_groups(list(self._members), len(self._key_bits), depth=0)
        if groups is None:
            return None
        counting: dict[str, _Tracking] = {}
        next_bit = self._key_bits.start
        for group in groups:
            counter = _Counter(next_bit, len(group))
            counting |= dict.fromkeys(group, _Tracking(counter.has_room(), counter.increment()))
            next_bit = counter.stop
        if next_bit > _STATE_BITS:
            return None
        return [counting, *map(self._by_bits, groups)]

    def _rules(self, tracking: Mapping[str, _Tracking], repeatable: list[str], is_checked: bool = False) -> str:
        name = self._name
        # A repeat could also be counted towards minProperties.
        has_untracked = bool(self._unlisted) or any(key not in tracking for key in self._optional)
        is_checked = is_checked or (self._is_json and self._fewest_extras > 1 and has_untracked)
        attribute = f'[capture="{UNTRACKED_OBJECT}"]' if is_checked else ""
        opening = self._punctuation.opening
        comma = self._punctuation.comma
        closing = self._punctuation.closing
        empty = self._punctuation.empty
        if not self._required and self._most_extras == 0:
            return f"{name}: {empty}"
        or_empty = "" if self._required or self._fewest_extras else f" | {empty}"
        # Every key may have an excuse, or one would rule out the other branches of an anyOf.
        excuse = "excuse? " if self._is_tight else ""
        run = f"{excuse}({self._unlisted}) ({comma} {excuse}({self._unlisted}))*"
        if not self._members and not self._extra_count.limit:
            return f"{name}: {opening} {run} {closing}{or_empty}"

        single = "\n    | ".join(self._member_choices(tracking, repeatable))
        members = f"{excuse}{name}_single::_"
        if self._stray_bar.limit:  # only a key with an excuse may be a stray
            bit = self._stray_bar.start
            members = f"{name}_single::set_bit({bit}){_ALWAYS} | excuse {name}_single::clear_bit({bit})"
        if self._takes_runs:
            members += f" | {run} {name}_after_run::_{_when(self._may_start_run())}"
        return "\n".join(
            [
                f"{name}{attribute}: {opening} {name}_member::0{or_empty}",
                f"{name}_member::_ : {members}",
                f"{name}_single::_ : {single}",
                f"{name}_after_run::_ : {comma} {excuse}{name}_single::_ | {closing}{_when(self._may_close())}",
                f"{name}_after_required::_ : {name}_next::{self._required_count.increment()}{_ALWAYS}",
                f"{name}_after_extra::_ : {name}_next::{self._extra_count.increment()}{_ALWAYS}",
                f"{name}_next::_ : {comma} {name}_member::_{_when(self._may_go_on())}",
                f"    | {closing}{_when(self._may_close())}",
            ]
        )

    def _member_choices(self, tracking: Mapping[str, _Tracking], repeatable: list[str]) -> list[str]:
        choices = []
        for key in self._required:
            tracked = tracking.get(key, _Tracking())
            condition = _all_of(tracked.condition, self._required_count.has_room())
            choices.append(self._choice(self._members[key], "required", tracked.update, condition))
        if self._most_extras == 0:
            return choices

        room_for_extra = "" if self._most_extras is None else self._extra_count.has_room()
        for key in self._optional:
            tracked = tracking.get(key, _Tracking())
            condition = _all_of(tracked.condition, room_for_extra)
            choices.append(self._choice(self._members[key], "extra", tracked.update, condition))

        may_stray = _any_of(self._required_count.is_full(), self._stray_bar.has_room())
        if self._unlisted and not self._takes_runs:
            choices.append(self._choice(f"({self._unlisted})", "extra", "_", _all_of(may_stray, room_for_extra)))
        elif self._unlisted and self._stray_bar.limit:
            condition = _all_of(self._required_count.has_room(), self._stray_bar.has_room())
            choices.append(self._choice(f"({self._unlisted})", "extra", "_", condition))
        # Where any key may be written, forbidding a repeat would only bend it into a key that nobody meant.
        for key in repeatable:
            condition = _all_of(f"not({tracking[key].condition})", may_stray)
            choices.append(self._choice(self._members[key], "extra", "_", condition))
        return choices

    def _may_start_run(self) -> str:
        return self._required_count.is_full() if self._stray_bar.limit else ""

    def _choice(self, member: str, kind: str, update: str, condition: str) -> str:
        return f"{member} {self._name}_after_{kind}::{update}{_when(condition)}"

    def _may_go_on(self) -> str:
        if self._most_extras is None:
            return ""
        counters = (self._required_count, self._extra_count)
        return _any_of(*(counter.has_room() for counter in counters if counter.limit))

    def _may_close(self) -> str:
        has_required = self._required_count.is_full()
        if not self._fewest_extras:
            return has_required
        return _all_of(has_required, self._extra_count.compare("ge", self._fewest_extras))


def _prefix_groups(keys: list[str], size: int, depth: int) -> list[list[str]] | None:
    """Groups of at most `size` keys, such that a prefix is either within one group, or shared by whole groups.

    The keys all have the same first `depth` characters.
    """
    if len(keys) <= size:
        return [keys]
    branches: dict[str | None, list[str]] = defaultdict(list)
    for key in keys:
        character = key[depth : depth + 1]
        # Characters that can be escaped share their first bytes, and so cannot be told apart here.
        branches[character if not character or has_one_spelling(character) else None].append(key)
    if len(branches.get(None, ())) > size:
        return None

    deeper: list[list[str]] = []
    packed: list[list[str]] = []
    for branch in sorted(branches.values(), key=len, reverse=True):
        if len(branch) > size:
            groups = _prefix_groups(branch, size, depth + 1)
            if groups is None:
                return None
            deeper += groups
        elif with_room := [group for group in packed if len(group) + len(branch) <= size]:
            with_room[0].extend(branch)
        else:
            packed.append(branch)
    return deeper + packed


def _all_of(first: str, second: str) -> str:
    if first and second:
        return f"and({first}, {second})"
    return first or second


def _any_of(*conditions: str) -> str:
    if not all(conditions):
        return ""
    return conditions[0] if len(conditions) == 1 else f"or({', '.join(conditions)})"


def _when(condition: str) -> str:
    return f" %if {condition}" if condition else ""
