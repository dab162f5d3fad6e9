"""JSON that a user gives, as checked text."""

import json
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import LorakitError, RequestError, first_line

# Bounds on a schema, and so on the time that compiling it takes.
_LONGEST_SCHEMA = 100_000
_DEEPEST_JSON = 64


def json_object_text(
    name: str,
    value: object,
    longest: int | None = _LONGEST_SCHEMA,
    error: type[LorakitError] = RequestError,
) -> str:
    """A dict, or the JSON text of one, as checked JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        if not isinstance(parsed, dict):
            raise TypeError(f"it is of type {type(parsed).__name__}")
        text = json.dumps(parsed, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as cause:
        raise error(f"{name} must be a JSON object, as a dict or as text: {first_line(cause)}.") from None
    if longest and len(text) > longest:
        raise error(f"{name} has {len(text)} characters, and may have {longest}. Shorten it.")
    if _is_too_deep(parsed):
        raise error(f"{name} is nested more than {_DEEPEST_JSON} levels deep. Flatten it.")
    return Checker(error).text(name, text)


def _is_too_deep(document: object) -> bool:
    containers: list[Any] = [document]
    for _ in range(_DEEPEST_JSON):
        children: list[object] = []
        for container in containers:
            children += container.values() if isinstance(container, dict) else container
        containers = [child for child in children if isinstance(child, dict | list | tuple)]
    return bool(containers)
