"""A trace that is listening to an engine."""

import os
import threading
from dataclasses import replace
from typing import Self

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.checks import Checker
from lorakit.base.errors import log
from lorakit.base.events import Event, FinishEvent
from lorakit.base.hooks import Hooks
from lorakit.tracing.files import checked_path
from lorakit.tracing.header import Header, TraceError
from lorakit.tracing.redaction import Redactor
from lorakit.tracing.trace import Trace
from lorakit.tracing.vocabulary import Vocabulary
from lorakit.tracing.writer import TraceWriter

_check = Checker(TraceError)


class Recording(Trace):
    """Records from the moment it is made until it is closed, or its `with` block ends."""

    def __init__(
        self,
        hooks: Hooks,
        model: str,
        vocabulary: Vocabulary,
        path: object,
        text: bool,
        max_events: int,
        public: bool = False,
    ) -> None:
        text = _check.flag("text", text)
        header = Header(model=model, text=text, first_step=hooks.step, block_tokens=BLOCK_TOKENS)
        file = None if path is None else checked_path(path)
        super().__init__(header, vocabulary, max_events, file)
        self._is_public = public
        self._redactor = None if text else Redactor()
        self._writer = None if file is None else TraceWriter(file, header, vocabulary)
        self._writer_lock = threading.RLock()  # closing may come from any thread
        self._process_id = os.getpid()
        self._hook = hooks.add("*", self._record)

    def close(self) -> None:
        """Stop recording. The events stay, and closing twice is harmless."""
        self._hook.remove()
        if self._has_own_file():
            with self._writer_lock:
                if self._writer:
                    self._writer.close()
                self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _has_own_file(self) -> bool:
        """A forked child leaves its parent's file alone, whose lock it may find held for ever."""
        return self._writer is not None and os.getpid() == self._process_id

    def _record(self, event: Event) -> None:
        if self._is_public and isinstance(event, FinishEvent):
            event = replace(event, error=event.public_error)
        if self._redactor:
            event = self._redactor.redact(event)
        self._keep(event)
        if self._has_own_file():
            with self._writer_lock:
                self._write(event)

    def _write(self, event: Event) -> None:
        try:
            if self._writer:
                self._writer.write(event)
        except TraceError as error:  # a full disk must not stop the engine
            self._writer = None
            note = f"{error} The file ends at step {event.step}, and the trace goes on in memory."
            self._file_notes.append(note)
            log.error(note)
