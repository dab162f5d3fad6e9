"""A job on an engine in this process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import partial

from lorakit.base.errors import ClosedError, GenerationError
from lorakit.engine.loop.streams import Call, Inbox
from lorakit.results import Delta
from lorakit.server.service.protocol import Job, Piece
from lorakit.server.service.tokenizing import TokenDecoder, prompt_offsets
from lorakit.server.service.tokens import NO_TOKENS, Tokens
from lorakit.server.workers import Workers

_PIECES_AT_A_STRETCH = 32
_MOST_TOKENS_DECODED_ON_THE_LOOP = 16


class EngineRun:
    def __init__(self, job: Job, call: Call, model: str, decoder: TokenDecoder, workers: Workers) -> None:
        self.ids = [sequence.id for sequence in call.sequences]
        self.model = model
        self.prompt_lengths = [sequence.prompt_length for sequence in call.sequences]
        self.queue_seconds: dict[str | None, float] = {}  # by id
        self.inbox = Inbox(call, job.streaming, asyncio.get_running_loop())
        self.held = ExitStack()  # released when the run is closed
        self._job = job
        self._decoder = decoder
        self._workers = workers
        self._started_answers: set[int] = set()
        self._offsets_by_prompt: dict[int, list[int] | None] = {}

    async def __aiter__(self) -> AsyncIterator[Piece]:
        count = 0
        while not self.inbox.exhausted:
            await self.inbox.arrival()
            delta = self.inbox.pop()
            self._raise_if_failed(delta)
            yield await self._decode(delta)
            count += 1
            if count % _PIECES_AT_A_STRETCH == 0:  # a backlog never waits, and would keep the loop to itself
                await asyncio.sleep(0)

    def close(self) -> None:
        with self.held:
            self.inbox.close()

    def _raise_if_failed(self, delta: Delta) -> None:
        completion = delta.completion
        if completion and completion.error:
            raise GenerationError(self.inbox.call.sequences[delta.index].error)
        if completion and completion.finish_reason == "cancelled":  # by the server, since the client is still here
            raise ClosedError

    async def _decode(self, delta: Delta) -> Piece:
        with_prompt = self._job.with_prompt_tokens and delta.index not in self._started_answers
        self._started_answers.add(delta.index)
        is_long = len(delta.logprobs or ()) > _MOST_TOKENS_DECODED_ON_THE_LOOP
        if with_prompt or is_long:
            return await self._workers.run(partial(self._piece, delta, with_prompt))
        return self._piece(delta, with_prompt)

    def _piece(self, delta: Delta, with_prompt: bool) -> Piece:
        queue_seconds = self.queue_seconds.get(self.ids[delta.index])
        task = self.inbox.call.sequences[delta.index].task
        if task and delta.completion:
            return Piece(delta, queue_seconds=queue_seconds, result=task.result(delta.completion))
        tokens = NO_TOKENS
        if delta.logprobs:
            tokens = self._decoder.decode(delta.token_ids, delta.logprobs, delta.top_logprobs)
        if not with_prompt:
            return Piece(delta, tokens, queue_seconds=queue_seconds)
        prompt = self._prompt(delta)
        offsets = self._prompt_offsets(delta.index, prompt)
        return Piece(delta, tokens, prompt, offsets, queue_seconds)

    def _prompt(self, delta: Delta) -> Tokens:
        done = delta.completion
        if done:
            return self._decoder.decode(done.prompt_token_ids, done.prompt_logprobs, done.prompt_top_logprobs)
        sequence = self.inbox.call.sequences[delta.index]
        return self._decoder.decode(sequence.tokens[: sequence.prompt_length])

    def _prompt_offsets(self, answer: int, prompt: Tokens) -> list[int] | None:
        number = answer // self._job.copies
        text = self._job.prompts[number]
        if not self._job.with_prompt_offsets or not isinstance(text, str):
            return None
        if number not in self._offsets_by_prompt:
            self._offsets_by_prompt[number] = prompt_offsets(self._decoder.tokenizer, text, list(prompt.ids))
        return self._offsets_by_prompt[number]
