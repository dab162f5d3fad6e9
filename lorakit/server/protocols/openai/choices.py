"""The `choices` of OpenAI's replies, whole or in chunks."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Protocol

from lorakit.results import Completion, Delta
from lorakit.server.http.json_chunks import LazyList
from lorakit.server.protocols.alignment import text_offsets, with_their_text
from lorakit.server.protocols.openai.bodies import Body, ChatBody, CompletionBody
from lorakit.server.protocols.openai.logprobs import Naming, by_id, by_text, chat_logprobs, text_logprobs
from lorakit.server.service.protocol import Json, Piece
from lorakit.server.service.tokens import NO_TOKENS

_IDS_AT_A_TIME = 4096


class Choices(Protocol):
    """Both methods give "choices", and whatever else the route puts beside them."""

    id_prefix: str
    object_name: str

    def whole(self, answers: list[Piece]) -> Json:
        """Of a reply that is not streamed."""

    def stream(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
        """Of each chunk."""


class TextChoices:
    id_prefix = "cmpl"
    object_name = "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        self._body = body
        self._is_scored = body.logprobs is not None

    def whole(self, answers: list[Piece]) -> Json:
        choices = (self._choice(answer, characters_before=0) for answer in answers)
        return {"choices": LazyList(choices, at_a_time=1)}

    async def stream(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
        if self._is_scored:  # an offset cannot be told until it is known whether a stop string cuts the text
            pieces = with_their_text(pieces)
        tells_of_tokens = self._is_scored or self._body.return_token_ids
        characters_sent: Counter[int] = Counter()
        async for piece in pieces:
            index = piece.delta.index
            choice = self._choice(piece, characters_sent[index])
            characters_sent[index] += len(choice["text"])
            if choice["text"] or tells_of_tokens or piece.delta.completion:
                yield {"choices": [choice]}

    def _choice(self, piece: Piece, characters_before: int) -> Json:
        delta = piece.delta
        choice: Json = {"index": delta.index}
        if self._body.return_token_ids:
            choice["prompt_token_ids"] = _prompt_ids(piece)
            choice["token_ids"] = delta.token_ids
        if not self._body.echo:
            piece = replace(piece, prompt=NO_TOKENS)
        echo = self._echo(piece)
        logprobs = None
        if self._is_scored:
            offsets = (characters_before + offset for offset in _offsets(piece, echo))
            logprobs = text_logprobs(piece, _naming(self._body)) | {"text_offset": LazyList(offsets)}
        return choice | {
            "text": echo + delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.completion.finish_reason if delta.completion else None,
        }

    def _echo(self, piece: Piece) -> str:
        if not piece.prompt:
            return ""
        prompt = self._body.prompts[piece.delta.index // self._body.n]
        return prompt if isinstance(prompt, str) else piece.prompt.decode(skip_special=False)


def _offsets(piece: Piece, echo: str) -> Iterator[int]:
    if piece.prompt_offsets is None:
        yield from text_offsets(piece.prompt.without_alternatives(), echo)
    else:
        yield from piece.prompt_offsets
    for offset in text_offsets(piece.tokens.without_alternatives(), piece.delta.text):
        yield len(echo) + offset


class ChatChoices:
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatBody) -> None:
        self._body = body
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"

    def whole(self, answers: list[Piece]) -> Json:
        choices = LazyList(map(self._whole_choice, answers), at_a_time=1)
        return {"choices": choices, **self._about_prompt(answers[0])}

    async def stream(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
        # The prompt belongs in the first chunk, which then has to wait for the first piece.
        is_opened = not self._body.asks_for_prompt
        if is_opened:
            for chunk in self._openings({}):
                yield chunk
        async for piece in pieces:
            if not is_opened:
                is_opened = True
                for chunk in self._openings(self._about_prompt(piece)):
                    yield chunk
            for choice in self._streamed_choices(piece):
                yield {"choices": [choice]}

    def _whole_choice(self, answer: Piece) -> Json:
        done = answer.delta.completion
        assert done is not None
        message: Json = {"role": "assistant", "content": done.text, **_reasoning(done.reasoning)}
        if done.tool_calls:
            message["content"] = done.text or None
            message["tool_calls"] = done.tool_calls
        choice = {"index": answer.delta.index, "message": message, "logprobs": None}
        return choice | self._about_tokens(answer) | {"finish_reason": _finish_reason(done)}

    def _openings(self, about_prompt: Json) -> Iterator[Json]:
        for index in range(self._body.n):
            chunk = {"choices": [_chunk_choice(index, {"role": "assistant", "content": ""})]}
            yield chunk | about_prompt if index == 0 else chunk

    def _streamed_choices(self, piece: Piece) -> list[Json]:
        delta = piece.delta
        about_tokens = self._about_tokens(piece)
        additions = list(_additions(delta))
        # The `openai` package says that arguments are done only if the end comes in a later chunk than they do.
        if delta.completion and (delta.tool_calls or not additions):
            additions.append({})
        if about_tokens and not additions:
            additions.append({})
        choices = [_chunk_choice(delta.index, addition) for addition in additions]
        if about_tokens:
            choices[0] |= about_tokens
        if delta.completion:
            choices[-1]["finish_reason"] = _finish_reason(delta.completion)
        return choices

    def _about_prompt(self, piece: Piece) -> Json:
        about: Json = {}
        if self._body.return_token_ids:
            about["prompt_token_ids"] = _prompt_ids(piece)
        if self._body.return_prompt_text:
            about["prompt_text"] = piece.prompt.decode(skip_special=False)
        return about

    def _about_tokens(self, piece: Piece) -> Json:
        about: Json = {}
        if piece.tokens:
            about["logprobs"] = chat_logprobs(piece, _naming(self._body))
        if self._body.return_token_ids:
            about["token_ids"] = piece.delta.token_ids
        return about


def _additions(delta: Delta) -> Iterator[Json]:
    """Each gets a chunk of its own. Many clients read only one kind from a chunk, and one piece of a call."""
    if delta.reasoning:
        yield _reasoning(delta.reasoning)
    if delta.text:
        yield {"content": delta.text}
    for call in delta.tool_calls:
        yield {"tool_calls": [call]}


def _reasoning(text: str | None) -> Json:
    """Under both of the names that clients read."""
    return {"reasoning": text, "reasoning_content": text}


def _chunk_choice(index: int, addition: Json) -> Json:
    return {"index": index, "delta": addition, "logprobs": None, "finish_reason": None}


def _finish_reason(completion: Completion) -> str:
    if completion.finish_reason == "stop" and completion.tool_calls:
        return "tool_calls"
    return completion.finish_reason


def _prompt_ids(piece: Piece) -> LazyList | None:
    """Only an answer's first piece has them."""
    return LazyList(piece.prompt.ids, _IDS_AT_A_TIME) if piece.prompt else None


def _naming(body: Body) -> Naming:
    return by_id if body.return_tokens_as_token_ids else by_text
