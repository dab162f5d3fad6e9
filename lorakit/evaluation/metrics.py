"""The user's own measures of an answer."""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex

from lorakit.base.checks import Checker
from lorakit.base.errors import first_line
from lorakit.display.findings import RESERVED_NAMES
from lorakit.evaluation.data.dataset import Row
from lorakit.evaluation.options import EvaluationError

_CODE_FENCE = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)

# In these scripts no space need part a word from the next, or from its ending.
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED = "".join(rf"\p{{Script_Extensions={script}}}" for script in _UNSPACED_SCRIPTS)
_CONTINUES_A_WORD = rf"[^\W{_UNSPACED}]"
_check = Checker(EvaluationError)


def _contains(output: str, expected: str) -> bool:
    """As whole words, so that 4 is not found in 42."""
    wanted = regex.escape(expected.strip().casefold())
    return bool(regex.search(f"(?<!{_CONTINUES_A_WORD}){wanted}(?!{_CONTINUES_A_WORD})", output.casefold()))


def _same_json(output: str, expected: str) -> bool:
    wanted = _json_value(expected)
    try:
        return _json_value(output) == wanted
    except (ValueError, RecursionError):
        return False


def _json_value(text: str) -> object:
    """Numbers are tagged, since to Python 1 equals true."""
    return json.loads(
        _without_fence(text),
        parse_int=lambda digits: ("number", int(digits)),
        parse_float=lambda digits: ("number", float(digits)),
    )


def _without_fence(text: str) -> str:
    fenced = _CODE_FENCE.fullmatch(text)
    return fenced[1] if fenced else text


BUILT_IN: dict[str, Callable[[str, str], bool]] = {"contains": _contains, "json": _same_json}


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., Any]
    takes_row: bool

    def score(self, output: str, expected: str, row: Row) -> float:
        extra = {"row": row.columns} if self.takes_row else {}
        try:
            result = self.function(output, expected, **extra)
        except Exception as error:  # the user's own code
            failure = f"{type(error).__name__}: {first_line(error)}"
            raise EvaluationError(f"The metric {self.name!r} failed in {row.place}, with {failure}.") from error
        with suppress(TypeError, ValueError):
            if not isinstance(result, str) and math.isfinite(result):
                return float(result)
        raise _check.refuse(f"In {row.place}, the result of the metric {self.name!r}", "a finite number", result)


def parse_metrics(given: object) -> list[Metric]:
    """A lone function is named "metric". In a list, each goes by its own name."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        named = list(given.items())
    elif callable(given):
        named = [("metric", given)]
    else:
        listed = given if isinstance(given, list | tuple) else [given]
        named = [(getattr(each, "__name__", str(each)), each) for each in listed]
    metrics = [_metric(name, each) for name, each in named if each != "exact"]  # that one is always there
    if len({metric.name for metric in metrics}) < len(metrics):
        raise EvaluationError("Two metrics have the same name. Give a dict from names to functions.")
    return metrics


def _metric(name: object, given: Any) -> Metric:
    if isinstance(given, str):
        _check.names("metric", [given], ["exact", *BUILT_IN])
        given = BUILT_IN[given]
    if not callable(given):
        raise _check.refuse("A metric", "a function of the output and the expected answer", given)
    if name in RESERVED_NAMES:
        raise EvaluationError(f"The report has a column {name!r} of its own. Give the metric another name.")
    return Metric(_check.text("A metric's name", name), given, _takes_row(given))


def _takes_row(function: Callable[..., object]) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some that are written in C have none
        return False
    takes_row = "row" in list(signature.parameters)[2:]
    try:
        signature.bind("output", "expected", **({"row": {}} if takes_row else {}))
    except TypeError:
        raise EvaluationError(
            f"A metric is called as metric(output, expected), with row= if it has that parameter. "
            f"This one takes {signature}."
        ) from None
    return takes_row
