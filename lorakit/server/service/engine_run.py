"""A job on an engine in this process."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from lorakit.base.errors import ClosedError, GenerationError
from lorakit.engine.loop.streams import Call, Inbox
from lorakit.results import Delta
from lorakit.server.service.protocol import Job, Piece, Token
from lorakit.tracing.vocabulary import Vocabulary

# JSON has no infinity. This is what OpenAI sends in its place.
_LOWEST_LOGPROB = -9999.0
_PIECES_AT_A_STRETCH = 32


class Speller:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def spell(
        self,
        ids: list[int],
        logprobs: Iterable[float | None] | None = None,
        likeliest: Iterable[dict[int, float] | None] | None = None,
    ) -> list[Token]:
        return [self._token(*position) for position in itertools.zip_longest(ids, logprobs or (), likeliest or ())]

    def _token(self, token: int, logprob: float | None, likeliest: dict[int, float] | None = None) -> Token:
        return Token(
            token,
            self._vocabulary.piece(token),
            token in self._special,
            None if logprob is None else max(logprob, _LOWEST_LOGPROB),
            tuple(self._token(*each) for each in (likeliest or {}).items()),
        )

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    @cached_property
    def _special(self) -> set[int]:
        return {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}


class EngineRun:
    def __init__(self, job: Job, call: Call, model: str, speller: Speller) -> None:
        self.ids = [sequence.id for sequence in call.sequences]
        self.model = model
        self.queue_seconds: dict[str | None, float] = {}
        self._job = job
        self._speller = speller
        self._begun: set[int] = set()
        self.inbox = Inbox(call, job.streaming, asyncio.get_running_loop())

    async def __aiter__(self) -> AsyncIterator[Piece]:
        spells = self._job.spell_prompt or self._job.settings.get("logprobs")
        for count in itertools.count(1):
            if self.inbox.exhausted:
                return
            if count % _PIECES_AT_A_STRETCH == 0:  # a backlog never waits, and would keep the loop to itself
                await asyncio.sleep(0)
            await self.inbox.arrival()
            delta = self.inbox.pop()
            if (completion := delta.completion) and completion.error:
                raise GenerationError(self.inbox.call.sequences[delta.index].error)
            if completion and completion.finish_reason == "cancelled":  # with its client still here
                raise ClosedError
            is_long = spells and not self._job.streaming
            yield await asyncio.to_thread(self._piece, delta) if is_long else self._piece(delta)

    def close(self) -> None:
        self.inbox.close()

    def _piece(self, delta: Delta) -> Piece:
        tokens = self._speller.spell(delta.token_ids, delta.logprobs, delta.top_logprobs) if delta.logprobs else []
        prompt = self._prompt(delta) if self._job.spell_prompt and delta.index not in self._begun else []
        self._begun.add(delta.index)
        return Piece(delta, tokens, prompt, self.queue_seconds.get(self.ids[delta.index]))

    def _prompt(self, delta: Delta) -> list[Token]:
        if done := delta.completion:
            return self._speller.spell(done.prompt_token_ids, done.prompt_logprobs, done.prompt_top_logprobs)
        sequence = self.inbox.call.sequences[delta.index]
        return self._speller.spell(sequence.tokens[: sequence.prompt_length])
