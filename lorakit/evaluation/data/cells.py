"""From a cell, in whatever form its table stored it, to text or messages."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

from lorakit.base.checks import Checker
from lorakit.base.dataset_fields import Fields, clean_messages, is_list_of_objects
from lorakit.evaluation.options import EvaluationError

Messages: TypeAlias = list[Fields]
Text: TypeAlias = str | Messages

_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")
_NAMES_A_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
# `datasets` writes a list to CSV as numpy prints it, with line breaks in place of commas.
_MISSING_COMMA = re.compile(r"\}\s*\n\s*\{")

_check = Checker(EvaluationError)


def plain_value(cell: Any) -> Any:
    """With lists in place of arrays, and None in place of NaN."""
    if hasattr(cell, "tolist") and getattr(cell, "ndim", 0) < 2:  # more dimensions are an image
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {key: plain_value(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain_value(each) for each in cell]
    if isinstance(cell, float) and math.isnan(cell):
        return None
    return cell


def text_or_messages(name: str, cell: object) -> Text:
    if isinstance(cell, str) and _STARTS_AS_MESSAGES.match(cell) and _NAMES_A_SPEAKER.search(cell):
        cell = structure(name, cell)
    if isinstance(cell, dict) and "role" in cell:
        cell = [cell]
    if isinstance(cell, list) and is_list_of_objects(cell):
        return clean_messages(cell)
    if isinstance(cell, int | float):  # a table reads an answer such as 42 as a number
        return str(cell)
    if not isinstance(cell, str):
        raise _check.refuse(name, "text or a list of messages", cell)
    return _check.text(name, cell)


def structure(name: str, cell: object) -> Any:
    """A list or a dict, which a CSV file holds as JSON or as Python prints it."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes
            return ast.literal_eval(_MISSING_COMMA.sub("}, {", cell.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise EvaluationError(f"{name} cannot be read as JSON. Save the data as JSON Lines or Parquet.") from None
