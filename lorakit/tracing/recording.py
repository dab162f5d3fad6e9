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
from lorakit.tracing.header import Header, TraceError
from lorakit.tracing.redaction import Redactor
from lorakit.tracing.trace import Trace, checked_path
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
        header = Header(model=model, text=_check.flag("text", text), first_step=hooks.step, block_tokens=BLOCK_TOKENS)
        file = None if path is None else checked_path(path)
        super().__init__(header, vocabulary, max_events, file)
        self._is_public = public
        self._redactor = None if text else Redactor()
        self._writer = None if file is None else TraceWriter(file, header, vocabulary)
        self._writing = threading.RLock()  # closing may come from another thread than the one that steps
        self._process_id = os.getpid()
        self._hook = hooks.add("*", self._record)

    def close(self) -> None:
        """Stop recording. The events stay, and closing twice is harmless."""
        self._hook.remove()
        if os.getpid() != self._process_id:
            return
        with self._writing:
            writer, self._writer = self._writer, None
            if writer:
                writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _record(self, event: Event) -> None:
        if self._is_public and isinstance(event, FinishEvent):
            event = replace(event, error=event.public_error)
        if self._redactor:
            event = self._redactor.redact(event)
        self._keep(event)
        if os.getpid() != self._process_id:
            return
        with self._writing:
            try:
                if self._writer:
                    self._writer.write(event)
            except TraceError as error:  # a full disk must not stop the engine, or the trace in memory
                self._writer = None
                self._file_notes.append(f"{error} The file ends at step {event.step}, and the trace goes on in memory.")
                log.error(self._file_notes[-1])
