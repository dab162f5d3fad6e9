"""LoRAX's and TGI's replies. They have the fields of both, and each client ignores the other's."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from statistics import fmean

from lorakit.results import Completion
from lorakit.server.http.json_chunks import LazyList
from lorakit.server.protocols.alignment import text_offsets, with_their_text
from lorakit.server.protocols.tgi.bodies import Parameters
from lorakit.server.service.protocol import Json, Piece
from lorakit.server.service.tokens import Token, TokenSpans


@dataclass(frozen=True)
class Replies:
    inputs: str
    parameters: Parameters
    seed: int | None  # of the first answer

    def whole(self, answers: list[Piece]) -> Json:
        best, *others = sorted(answers, key=_mean_logprob, reverse=True)
        reply: Json = {"generated_text": self._text(best)}
        if self.parameters.details or self.parameters.decoder_input_details:
            reply["details"] = self._details(best)
            if others:
                sequences = map(self._other_sequence, others)
                reply["details"]["best_of_sequences"] = LazyList(sequences, at_a_time=1)
        return reply

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncGenerator[Json, None]:
        """One for each token. The last also has the whole text."""
        count = 0
        async for piece in with_their_text(pieces):
            count_after_piece = count + len(piece.tokens)
            for token, text in zip(piece.tokens, _token_texts(piece), strict=True):
                count += 1
                event = {
                    "index": count,
                    "token": self._token(token, text),
                    "generated_text": None,
                    "details": None,
                }
                if self.parameters.top_n_tokens:
                    event["top_tokens"] = self._top_tokens(token)
                if piece.delta.completion and count == count_after_piece:
                    event["generated_text"] = self._text(piece)
                    event["details"] = self._summary(piece) if self.parameters.details else None
                yield event

    def _other_sequence(self, answer: Piece) -> Json:
        return {"generated_text": self._text(answer), **self._details(answer)}

    def _text(self, last: Piece) -> str:
        echo = self.inputs if self.parameters.return_full_text else ""
        return echo + _completion(last).text

    def _summary(self, last: Piece) -> Json:
        completion = _completion(last)
        return {
            "finish_reason": _finish_reason(completion),
            "prompt_tokens": completion.prompt_tokens,
            "input_length": completion.prompt_tokens,
            "generated_tokens": len(completion.token_ids),
            "skipped_tokens": 0,
            "seed": None if self.seed is None else self.seed + last.delta.index,
        }

    def _details(self, answer: Piece) -> Json:
        details = self._summary(answer)
        details["prefill"] = LazyList(map(_scored, answer.prompt.without_alternatives()))
        details["tokens"] = LazyList(map(self._token, answer.tokens, _token_texts(answer)))
        if self.parameters.top_n_tokens:
            details["top_tokens"] = LazyList(map(self._top_tokens, answer.tokens))
        return details

    def _token(self, token: Token, text: str) -> Json:
        entry = _scored(token) | {"text": text, "special": token.is_special, "skipped": False}
        count = self.parameters.return_k_alternatives
        if count:
            entry["alternative_tokens"] = [_scored(each) for each in token.alternatives[:count]]
        return entry

    def _top_tokens(self, token: Token) -> list[Json]:
        likeliest = token.alternatives[: self.parameters.top_n_tokens]
        return [_scored(each) | {"special": each.is_special} for each in likeliest]


def tokenize_reply(text: str, spans: TokenSpans, truncate: int | None) -> LazyList:
    def entry(position: int) -> Json:
        start = spans.starts[position]
        stop = spans.stops[position]
        return {"id": spans.ids[position], "text": text[start:stop], "start": start, "stop": stop}

    positions = range(len(spans.ids))
    kept = positions[-truncate:] if truncate else positions
    return LazyList(map(entry, kept))


def _completion(last: Piece) -> Completion:
    assert last.delta.completion is not None
    return last.delta.completion


def _finish_reason(completion: Completion) -> str:
    if completion.finish_reason == "length":
        return "length"
    return "eos_token" if completion.stop_string is None else "stop_sequence"


def _scored(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob}


def _mean_logprob(answer: Piece) -> float:
    return fmean(answer.delta.logprobs or [0.0])


def _token_texts(piece: Piece) -> Iterator[str]:
    """The text of each token. Those that are not special add up to the piece's text, which lacks any stop string."""
    text = piece.delta.text
    tokens = piece.tokens.without_alternatives()
    offsets = text_offsets((token for token in tokens if not token.is_special), text)
    next(offsets, None)  # each token's text ends where that of the next starts
    start = 0
    for token in tokens:
        if token.is_special:
            yield token.text
            continue
        stop = next(offsets, len(text))
        yield text[start:stop]
        start = stop
