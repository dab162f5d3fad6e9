"""Answers a JSON Lines file of requests, with one line out for each line in."""

from __future__ import annotations

import asyncio
import json
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.base.errors import LorakitError, RequestError, first_line
from lorakit.base.settings import DefaultLimit, Request
from lorakit.cli.terminal import note, progress_bar
from lorakit.results import Completion

if TYPE_CHECKING:
    from lorakit.api import Engine

Record = dict[str, Any]

_SHAPE = 'A line must be a JSON object with either "prompt" or "messages".'
# Enough to keep batches full, and a bound on what waits for an earlier line to be written.
_LINES_IN_FLIGHT = 256
# What a line of output has of its Completion. Programs read these, so a name here stays for good.
_ALWAYS = (
    *("text", "token_ids", "finish_reason", "adapter", "prompt_tokens", "cached_tokens"),
    *("first_token_seconds", "total_seconds"),
)
_ON_REQUEST = {
    "logprobs": ("logprobs", "token_texts"),
    "top_logprobs": ("top_logprobs",),
    "prompt_logprobs": ("prompt_logprobs", "prompt_token_ids"),
    "prompt_top_logprobs": ("prompt_top_logprobs",),
}


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it. A bad byte fails only the request that it is in."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by number."""
    try:
        text = decode(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    except OSError as error:
        raise LorakitError(f"Cannot read {path}: {first_line(error)}.") from None
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        raise LorakitError(
            f"{path} is a JSON array. Give JSON Lines: one request on each line, with no brackets around them."
        )
    if not text.strip():
        note(f"Warning: {path} holds no requests.", style="yellow")
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return {number: line for number, line in enumerate(lines, 1) if line.strip()}


def record_of(completion: Completion) -> Record:
    asked = (name for cause, names in _ON_REQUEST.items() if getattr(completion, cause) is not None for name in names)
    names = *_ALWAYS, *asked, *(["tool_calls"] if completion.tool_calls else [])
    return {name: getattr(completion, name) for name in names}


def answer_lines(engine: Engine, lines: dict[int, str], settings: Record, raw: bool) -> bool:
    """Print each answer as soon as those before it are printed. Says whether none failed."""
    counts: Counter[str] = Counter()
    limit = settings["max_tokens"]

    async def print_all() -> None:
        with progress_bar("Generating", len(lines), hidden=sys.stdout.isatty()) as advance:
            async for record in _answers_in_order(engine, lines, settings, raw):
                print(json.dumps(record), flush=True)
                counts["failed"] += "error" in record
                counts["cut"] += record["finish_reason"] == "length" and len(record["token_ids"]) == limit
                advance()

    asyncio.run(print_all())
    if counts["cut"] and isinstance(limit, DefaultLimit):
        note(f"{counts['cut']} stopped at {limit} new tokens. Pass --max-tokens for more.")
    if counts["failed"]:
        note(f'{counts["failed"]} of {len(lines)} lines failed. Each has an "error" that says why.', style="red")
    return not counts["failed"]


async def _answers_in_order(
    engine: Engine, lines: dict[int, str], settings: Record, raw: bool
) -> AsyncIterator[Record]:
    running: deque[asyncio.Task[Record]] = deque()
    for number, line in lines.items():
        running.append(asyncio.create_task(_answer(engine, number, line, settings, raw)))
        if len(running) == _LINES_IN_FLIGHT:
            yield await running.popleft()
    while running:
        yield await running.popleft()


async def _answer(engine: Engine, number: int, line: str, settings: Record, raw: bool) -> Record:
    label: Record = {"line": number}
    try:
        fields = _parse(line)
        if "id" in fields:
            label["id"] = fields.pop("id")
        completion = await _ask(engine, fields, settings, raw)
    except LorakitError as error:
        return label | {"finish_reason": "error", "error": str(error)}
    return label | record_of(completion)


def _ask(engine: Engine, fields: Record, shared: Record, raw: bool) -> Awaitable[Completion]:
    messages, prompt = fields.pop("messages", None), fields.pop("prompt", None)
    if (messages is None) == (prompt is None):  # a table's export has null in the column that a row does not use
        raise RequestError(_SHAPE)
    request = Request(messages if prompt is None else prompt)
    request.settings = fields  # not as keywords, which a key such as "self" would break
    first = request.prompt[0] if isinstance(request.prompt, list) and request.prompt else None
    is_chat = prompt is None or isinstance(first, dict) or (isinstance(prompt, str) and not raw)
    if not is_chat or (isinstance(first, dict) and first.get("role") in ("system", "developer")):
        shared = {name: value for name, value in shared.items() if name != "system"}
    call: Callable[..., Awaitable[Completion]] = engine.achat if is_chat else engine.agenerate
    return call(request, **shared)


def _parse(line: str) -> Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The line is not JSON ({first_line(error)}). Put each request on one line.") from None
    if isinstance(fields, str):
        return {"prompt": fields}
    if not isinstance(fields, dict):
        raise RequestError(_SHAPE)
    return fields
