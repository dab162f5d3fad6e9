"""Answers the rows of a file, with one line out for each row in."""

import asyncio
import json
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TextIO

from lorakit.base.errors import GenerationError, LorakitError, RequestError
from lorakit.base.json_rows import Rows
from lorakit.base.options import EngineOptions
from lorakit.base.settings import DefaultLimit, Request
from lorakit.cli.generate.answer_file import VERSION, Record, StoredAnswer, cannot_resume, record_of
from lorakit.cli.generate.digests import Digester, Digests
from lorakit.cli.generate.rows import Fields, Row, parse_row
from lorakit.cli.terminal import note, progress_bar
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.streams import Call, acomplete
from lorakit.results import Completion

# Enough to keep batches full, and a bound on what waits for an earlier line to be written.
_LINES_IN_FLIGHT = 256
_MOST_COLUMNS_LISTED = 12
_DIFFERENCES = {
    "input": "is for another request or image than the input has there",
    "model": "came from another model",
    "adapter": "came from another adapter, or from an earlier save of this one",
    "settings": "was made with other settings",
}


@dataclass
class Tally:
    failed: int = 0
    at_default_limit: int = 0
    plain_completions: int = 0  # rows whose prompt went through a template that their training may not have had
    extra_columns: dict[str, None] = field(default_factory=dict)  # as an ordered set


def _raise_first_failure(completions: list[Completion]) -> None:
    """One of several answers fails without raising. Its line must fail, or a later run would not ask again."""
    for completion in completions:
        if completion.error:
            raise GenerationError(completion.error)


class Answerer:
    def __init__(self, core: EngineCore, options: EngineOptions, rows: Rows, settings: Fields, raw: bool) -> None:
        self._core = core
        self._digester = Digester(core, options)
        self._rows = rows
        self._settings = settings
        self._raw = raw
        self._tally = Tally()

    def check_resumable(self, path: Path, stored: Mapping[int, StoredAnswer]) -> None:
        """Raise unless this run would ask for each of these answers exactly as the run that made it did."""
        adapter_digests: dict[str, str] = {}  # a folder may have more adapters than fit in memory, so each is read once
        for number, answer in stored.items():
            if number not in self._rows:
                raise cannot_resume(path, f"it answers line {number}, which the input does not have")
            row = self._parse(number)
            adapter = row.settings.get("adapter")
            try:
                digests = self._digester.of_request(self._rows[number], row)
                if repr(adapter) not in adapter_digests:
                    adapter_digests[repr(adapter)] = self._digester.of_adapter(adapter)
            except LorakitError as error:
                reason = f"it answers line {number}, which would now fail ({str(error).rstrip('.')})"
                raise cannot_resume(path, reason) from None
            digests["adapter"] = adapter_digests[repr(adapter)]
            for part, difference in _DIFFERENCES.items():
                if answer.digests.get(part) != digests[part]:
                    raise cannot_resume(path, f"its answer to line {number} {difference}")

    def answer(self, output: TextIO, answered: Mapping[int, object]) -> bool:
        """Write each missing answer as soon as those before it are written. Says whether none failed."""
        numbers = [number for number in self._rows if number not in answered]
        asyncio.run(self._write_all(numbers, output))
        self._say_how_it_went()
        return not self._tally.failed

    async def _write_all(self, numbers: list[int], output: TextIO) -> None:
        is_on_screen = output is sys.stdout and output.isatty()
        done = len(self._rows) - len(numbers)
        with progress_bar("Generating", len(self._rows), done, hidden=is_on_screen) as advance:
            async for record in self._records_in_order(numbers):
                output.write(json.dumps(record) + "\n")
                output.flush()
                advance()

    async def _records_in_order(self, numbers: list[int]) -> AsyncIterator[Record]:
        running: deque[asyncio.Task[Record]] = deque()
        for number in numbers:
            running.append(asyncio.create_task(self._record(number)))
            if len(running) == _LINES_IN_FLIGHT:
                yield await running.popleft()
        while running:
            yield await running.popleft()

    async def _record(self, number: int) -> Record:
        row = self._parse(number)
        digests: Digests = {}

        def prepare() -> Call:
            self._refuse_bad_row(row)
            call = self._core.prepare(Request(row.prompt), row.settings, chat=row.is_chat)
            digests.update(self._digester.of_request(self._rows[number], row))
            digests["adapter"] = self._digester.of_adapter(row.settings.get("adapter"))
            return call

        record: Record = {"line": number}
        if "id" in row.copied:
            record["id"] = row.copied["id"]
        try:
            result = await acomplete(prepare)
            completions = result if isinstance(result, list) else [result]
            _raise_first_failure(completions)
        except LorakitError as error:
            self._tally.failed += 1
            return record | {"finish_reason": "error", "error": str(error), **row.copied, "version": VERSION}
        self._count(row, completions)
        record |= record_of(completions[0])
        if isinstance(result, list):  # the row has an n
            record["answers"] = [record_of(completion) for completion in completions]
        return record | row.copied | {"version": VERSION, "digests": digests}

    def _parse(self, number: int) -> Row:
        return parse_row(self._rows[number], self._settings, self._raw)

    def _refuse_bad_row(self, row: Row) -> None:
        if row.error:
            raise RequestError(row.error)
        # In a dataset "model" is an ordinary column, but over HTTP it chooses the adapter.
        model = row.copied.get("extra", {}).get("model")
        if isinstance(model, str) and model != row.settings.get("adapter") and model in self._adapter_names:
            raise RequestError(f'"model" does not choose an adapter here. Write "adapter": {json.dumps(model)}.')

    @cached_property
    def _adapter_names(self) -> set[str]:
        return set(self._core.registry.names())

    def _count(self, row: Row, completions: list[Completion]) -> None:
        limit = row.settings.get("max_tokens")
        for completion in completions:
            is_at_limit = completion.finish_reason == "length" and len(completion.token_ids) == limit
            self._tally.at_default_limit += is_at_limit and isinstance(limit, DefaultLimit)
        self._tally.plain_completions += row.has_plain_completion and row.is_chat
        self._tally.extra_columns |= dict.fromkeys(row.copied.get("extra", ()))

    def _say_how_it_went(self) -> None:
        tally = self._tally
        if tally.extra_columns:
            names = ", ".join(list(tally.extra_columns)[:_MOST_COLUMNS_LISTED])
            note(f'Copied to "extra", and not shown to the model: {names}.')
        if "choices" in tally.extra_columns:
            note('To hold an answer to its "choices", name that column "choice".')
        if tally.plain_completions:
            note(
                "Plain-text prompts with a completion went through the chat template. "
                "If they were trained without it, as TRL does, pass --raw.",
                style="yellow",
            )
        if tally.at_default_limit:
            limit = self._settings["max_tokens"]
            note(f"{tally.at_default_limit} stopped at {limit} new tokens. Pass --max-tokens for more.")
        if tally.failed:
            note(f'{tally.failed} of {len(self._rows)} lines failed. Each has an "error" that says why.', style="red")
