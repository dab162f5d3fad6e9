"""LoRAX's and TGI's replies. They have the fields of both, and each client ignores the other's."""

import codecs
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from statistics import fmean

from lorakit.server.protocols.tgi.bodies import GenerateBody
from lorakit.server.service.protocol import Job, Json, Piece, Token


@dataclass(frozen=True)
class Replies:
    body: GenerateBody
    job: Job

    def whole(self, answers: list[Piece]) -> Json:
        best, *others = sorted(answers, key=_mean_logprob, reverse=True)
        reply: Json = {"generated_text": self._text(best)}
        if self.body.parameters.details or self.body.parameters.decoder_input_details:
            reply["details"] = self._details(best)
            if others:
                sequences = [{"generated_text": self._text(each), **self._details(each)} for each in others]
                reply["details"]["best_of_sequences"] = sequences
        return reply

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncGenerator[Json, None]:
        """One for each token. It waits while the engine holds back its text, which may be a stop string."""
        waiting: list[Token] = []
        text, count = "", 0
        async for piece in pieces:
            waiting, text = waiting + piece.tokens, text + piece.delta.text
            if not piece.delta.completion and _is_held_back(waiting, text):
                continue
            for token, share in zip(waiting, _shares(waiting, text), strict=True):
                count += 1
                event = {"index": count, "token": self._token(token, share), "generated_text": None, "details": None}
                if self.body.parameters.top_n_tokens:
                    event["top_tokens"] = self._top_tokens(token)
                if piece.delta.completion and token is waiting[-1]:
                    details = self._summary(piece) if self.body.parameters.details else None
                    event |= {"generated_text": self._text(piece), "details": details}
                yield event
            waiting, text = [], ""

    def _text(self, last: Piece) -> str:
        assert last.delta.completion is not None
        return (self.body.inputs if self.body.parameters.return_full_text else "") + last.delta.completion.text

    def _summary(self, last: Piece) -> Json:
        done, seed = last.delta.completion, self.job.settings.get("seed")
        assert done is not None
        ending = "stop_sequence" if self.body.parameters.stop and not last.tokens[-1].special else "eos_token"
        return {
            "finish_reason": "length" if done.finish_reason == "length" else ending,
            "prompt_tokens": done.prompt_tokens,
            "input_length": done.prompt_tokens,
            "generated_tokens": len(done.token_ids),
            "skipped_tokens": 0,
            "seed": None if seed is None else seed + last.delta.index,
        }

    def _details(self, answer: Piece) -> Json:
        shares = _shares(answer.tokens, answer.delta.text)
        details = self._summary(answer) | {
            "prefill": [_scored(token) for token in answer.prompt],
            "tokens": [self._token(token, share) for token, share in zip(answer.tokens, shares, strict=True)],
        }
        if self.body.parameters.top_n_tokens:
            details["top_tokens"] = [self._top_tokens(token) for token in answer.tokens]
        return details

    def _token(self, token: Token, text: str) -> Json:
        entry = _scored(token) | {"text": text, "special": token.special, "skipped": False}
        if count := self.body.parameters.return_k_alternatives:
            entry["alternative_tokens"] = [_scored(each) for each in token.alternatives[:count]]
        return entry

    def _top_tokens(self, token: Token) -> list[Json]:
        likeliest = token.alternatives[: self.body.parameters.top_n_tokens]
        return [_scored(each) | {"special": each.special} for each in likeliest]


def _scored(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob}


def _mean_logprob(answer: Piece) -> float:
    return fmean(answer.delta.logprobs or [0.0])


def _is_held_back(tokens: list[Token], text: str) -> bool:
    spelt = b"".join(token.spelling for token in tokens if not token.special).decode(errors="replace")
    return spelt != text and spelt.startswith(text)


def _shares(tokens: list[Token], text: str) -> list[str]:
    """The text of each token. Those that are not special add up to `text`, which lacks any stop string."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    last = next((token for token in reversed(tokens) if not token.special), None)
    shares, start = [], 0
    for token in tokens:
        if token.special:
            shares.append(token.text)
            continue
        stop = len(text) if token is last else start + len(decoder.decode(token.spelling))
        shares.append(text[start:stop])
        start = stop
    return shares
