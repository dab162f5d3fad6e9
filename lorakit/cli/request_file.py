"""Answers a JSON Lines file of requests, with one line out for each line in."""

from __future__ import annotations

import asyncio
import json
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.progress import MofNCompleteColumn, Progress

from lorakit.cli.terminal import messages, note
from lorakit.errors import LorakitError, RequestError, first_line
from lorakit.request import Completion, DefaultLimit, Request

if TYPE_CHECKING:
    from lorakit.engine.engine import Engine

Record = dict[str, Any]

# Enough to keep batches full, and a bound on what waits for an earlier line to be written.
_LINES_IN_FLIGHT = 256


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
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return {number: line for number, line in enumerate(lines, 1) if line.strip()}


def record_of(completion: Completion) -> Record:
    fields = asdict(completion) | {"prompt_tokens": completion.prompt_tokens}
    del fields["id"], fields["drafted"], fields["thumbnails"]
    if completion.logprobs is None:
        del fields["token_texts"]
    if not completion.tool_calls:
        del fields["tool_calls"]
    if completion.prompt_logprobs is None:
        del fields["prompt_token_ids"]
    return {name: value for name, value in fields.items() if value is not None or name == "adapter"}


def answer_lines(engine: Engine, lines: dict[int, str], settings: Record, raw: bool, output: TextIO) -> bool:
    """Write each answer as soon as those before it are written. Says whether none failed."""
    reasons: Counter[str] = Counter()

    async def write_all(progress: Progress) -> None:
        task = progress.add_task("Generating", total=len(lines))
        async for record in _answers_in_order(engine, lines, settings, raw):
            print(json.dumps(record), file=output, flush=True)
            reasons[record["finish_reason"]] += 1
            reasons["limit"] += (
                record["finish_reason"] == "length" and len(record["token_ids"]) == settings["max_tokens"]
            )
            progress.advance(task)

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=messages, redirect_stdout=False, disable=output.isatty()) as progress:
        asyncio.run(write_all(progress))
    if reasons["limit"] and isinstance(settings["max_tokens"], DefaultLimit):
        note(f"{reasons['limit']} stopped at {settings['max_tokens']} new tokens. Pass --max-tokens for more.")
    if reasons["error"]:
        note(
            f'{reasons["error"]} of {len(lines)} lines failed. Each has an "error" that says why.',
            style="red",
        )
    return not reasons["error"]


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
        is_chat = "messages" in fields or (not raw and isinstance(fields["prompt"], str))
        request = Request(fields.pop("messages" if "messages" in fields else "prompt"))
        request.settings = fields  # not as keywords, which a key such as "self" would break
        call: Callable[..., Awaitable[Completion]] = engine.achat if is_chat else engine.agenerate
        completion = await call(
            request, **{name: value for name, value in settings.items() if is_chat or name != "system"}
        )
    except LorakitError as error:
        return label | {"finish_reason": "error", "error": str(error)}
    return label | record_of(completion)


def _parse(line: str) -> Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The line is not JSON ({first_line(error)}). Put each request on one line.") from None
    if isinstance(fields, str):
        return {"prompt": fields}
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        raise RequestError('A line must be a JSON object with either "prompt" or "messages".')
    return fields
