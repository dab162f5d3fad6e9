"""Takes prompts and answers out of events, and leaves enough to tell which of them start alike."""

import hashlib
import secrets
from array import array
from dataclasses import dataclass, fields, replace
from typing import Any

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.events import AdmitEvent, Event, EvictEvent, FinishEvent, ImageEvent


@dataclass(frozen=True, slots=True, kw_only=True)
class RedactedAdmitEvent(AdmitEvent):
    prompt_tokens: int
    fingerprints: tuple[str, ...]  # one for each full block of the prompt


@dataclass(frozen=True, slots=True, kw_only=True)
class RedactedFinishEvent(FinishEvent):
    generated_tokens: int
    fingerprints: tuple[str, ...]  # one for each block that the answer filled


def values_of(event: Event) -> dict[str, Any]:
    """The fields that a trace stores."""
    return {field.name: getattr(event, field.name) for field in fields(event) if field.compare}


class Redactor:
    """Every digest is keyed with a secret that is never stored, so a reader cannot test a guess at a prompt."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(16)
        self._tails: dict[str | None, tuple[int, ...]] = {}  # of running prompts, after their last full block

    def redact(self, event: Event) -> Event:
        match event:
            case AdmitEvent():
                return self._admit(event)
            case FinishEvent():
                return self._finish(event)
            case EvictEvent():
                image_key = event.image_key and self._digest(event.image_key.encode())
                return replace(event, block_keys=self._digests(event.block_keys), image_key=image_key)
            case ImageEvent():
                return replace(event, key=self._digest(event.key.encode()))
        return event

    def _admit(self, event: AdmitEvent) -> Event:
        prompt = event.prompt_token_ids
        self._tails[event.request_id] = prompt[len(prompt) - len(prompt) % BLOCK_TOKENS :]
        hidden: dict[str, Any] = {
            "prompt_token_ids": (),
            "missed_key": event.missed_key and self._digest(event.missed_key.encode()),
            "salt": event.salt and self._digest(event.salt.encode()),
            "image_digests": self._digests(event.image_digests),
        }
        return RedactedAdmitEvent(
            **values_of(event) | hidden, prompt_tokens=len(prompt), fingerprints=self._fingerprints(prompt)
        )

    def _finish(self, event: FinishEvent) -> Event:
        tail = self._tails.pop(event.request_id, None)
        return RedactedFinishEvent(
            **values_of(replace(event, token_ids=())),
            generated_tokens=len(event.token_ids),
            fingerprints=() if tail is None else self._fingerprints(tail + event.token_ids[:-1]),
        )

    def _fingerprints(self, tokens: tuple[int, ...]) -> tuple[str, ...]:
        stops = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
        return tuple(self._digest(array("I", tokens[stop - BLOCK_TOKENS : stop]).tobytes()) for stop in stops)

    def _digests(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self._digest(key.encode()) for key in keys)

    def _digest(self, data: bytes) -> str:
        return hashlib.blake2b(data, key=self._secret, digest_size=8).hexdigest()
