"""Makes and runs an evaluation's requests, and takes their blocks out of the prefix cache again."""

import secrets
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lorakit.base.errors import ClosedError, GenerationError
from lorakit.engine.core import EngineCore
from lorakit.engine.loop.streams import Call, Inbox
from lorakit.engine.sequence import Sequence
from lorakit.engine.tasks.intake import TaskIntake
from lorakit.evaluation.candidates import Candidate
from lorakit.results import Completion, Delta


class Requests:
    """Left in the cache, every row's blocks would take new memory, and push out those of other requests."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.on_delta: Callable[[], object] = lambda: None
        # With a salt of its own, no block that it forgets is anyone else's.
        self._salt = secrets.token_hex(16)
        self._never_cancelled = threading.Event()
        self._users: dict[bytes, set[str]] = {}  # by a block's key, the rows that have used it lately
        self._kept: set[bytes] = set()

    def sequence(self, candidate: Candidate, prompt: object, settings: Mapping[str, Any], chat: bool) -> Sequence:
        intake = self.core.intake
        item = intake.parse(prompt, self._settings(candidate, settings), chat)
        (sequence,) = intake.sequences(item, candidate.selector, 1, self._never_cancelled)
        return sequence

    def classification(self, candidate: Candidate, text: object, settings: Mapping[str, Any]) -> Sequence:
        hidden_size = self.core.model.modules.hidden_size
        intake = TaskIntake(self.core.intake, "classify", hidden_size, self._never_cancelled, candidate.selector)
        return intake.sequence(text, self._settings(candidate, settings))

    def run(
        self, sequences: list[Sequence], places: list[str], goes_on: Callable[[Delta], bool] | None = None
    ) -> list[Completion]:
        """In one batch. `places` name their rows. A sequence is cancelled once `goes_on` refuses a delta of it."""
        driver = self.core.driver
        driver.refuse_inside_hook()
        inbox = Inbox(Call(None, driver, sequences, is_batch=True), streaming=goes_on is not None)
        cancelled = set()
        try:
            inbox.submit()
            while not inbox.exhausted:
                inbox.wait()
                delta = inbox.pop()
                self.on_delta()
                sequence = sequences[delta.index]
                if sequence.error:
                    subject = sequence.adapter_name or "The base"
                    raise GenerationError(f"{subject} failed in {places[delta.index]}. ", sequence.error)
                if delta.completion and delta.completion.finish_reason == "cancelled" and delta.index not in cancelled:
                    raise ClosedError("The engine was closed before the evaluation had ended.")
                if goes_on and not goes_on(delta):
                    cancelled.add(delta.index)
                    driver.post(partial(driver.stepper.cancel, [sequence]))
            return [inbox.completions[index] for index in range(len(sequences))]
        finally:
            inbox.close()
            driver.post(partial(self._note_users, sequences, places))

    def forget_unshared(self, last_place: str) -> None:
        """Keep only what the next rows may need: the blocks that several rows used, and the last row's."""
        self.core.driver.post(partial(self._forget_unshared, last_place))

    def close(self) -> None:
        self.core.driver.post(self._forget_all)

    def _settings(self, candidate: Candidate, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**settings, "adapter": candidate.adapter, "cache_salt": self._salt}

    # These run between two steps, since another thread may be stepping.

    def _note_users(self, sequences: list[Sequence], places: list[str]) -> None:
        for sequence, place in zip(sequences, places, strict=True):
            for key in sequence.block_keys:
                self._users.setdefault(key, set()).add(place)

    def _forget_unshared(self, last_place: str) -> None:
        shared = set()
        for key, places in self._users.items():
            if len(places) > 1 or key in self._kept or last_place in places:
                shared.add(key)
        self.core.driver.stepper.forget_blocks((self._kept | self._users.keys()) - shared)
        self._kept = shared
        self._users = {}

    def _forget_all(self) -> None:
        self.core.driver.stepper.forget_blocks(self._kept | self._users.keys())
