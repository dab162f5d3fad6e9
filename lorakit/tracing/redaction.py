"""Takes prompts and answers out of events, and leaves enough to tell which of them start alike."""

import hashlib
import secrets
from array import array
from dataclasses import dataclass, replace

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.base.events import (
    AdmitEvent,
    Event,
    EvictEvent,
    FinishEvent,
    ImageEvent,
    stored_fields,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class RedactedAdmitEvent(AdmitEvent):
    prompt_tokens: int
    fingerprints: tuple[str, ...]  # one for each full block of the prompt


@dataclass(frozen=True, slots=True, kw_only=True)
class RedactedFinishEvent(FinishEvent):
    generated_tokens: int
    fingerprints: tuple[str, ...]  # one for each block that the answer filled


class Redactor:
    """Hashes with a secret that is never stored, so a reader cannot test a guess at a prompt."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(16)
        # For each running request, the tokens of its prompt after the last full block.
        self._tails: dict[str | None, tuple[int, ...]] = {}

    def redact(self, event: Event) -> Event:
        match event:
            case AdmitEvent():
                return self._redact_admit(event)
            case FinishEvent():
                return self._redact_finish(event)
            case EvictEvent():
                block_keys = tuple(map(self._hide, event.block_keys))
                image_key = event.image_key and self._hide(event.image_key)
                return replace(event, block_keys=block_keys, image_key=image_key)
            case ImageEvent():
                return replace(event, key=self._hide(event.key))
        return event

    def _redact_admit(self, event: AdmitEvent) -> Event:
        prompt = event.prompt_token_ids
        in_full_blocks = len(prompt) // BLOCK_TOKENS * BLOCK_TOKENS
        self._tails[event.request_id] = prompt[in_full_blocks:]
        fields = stored_fields(event)
        fields.update(
            prompt_token_ids=(),
            prompt_tokens=len(prompt),
            fingerprints=self._fingerprints(prompt),
            missed_key=event.missed_key and self._hide(event.missed_key),
            salt=event.salt and self._hide(event.salt),
            image_digests=tuple(map(self._hide, event.image_digests)),
        )
        return RedactedAdmitEvent(**fields)

    def _redact_finish(self, event: FinishEvent) -> Event:
        fields = stored_fields(event)
        fields.update(token_ids=(), generated_tokens=len(event.token_ids), fingerprints=())
        tail = self._tails.pop(event.request_id, None)
        if tail is not None:
            # The answer's last token is never computed, so it is in no block.
            fields["fingerprints"] = self._fingerprints(tail + event.token_ids[:-1])
        return RedactedFinishEvent(**fields)

    def _fingerprints(self, tokens: tuple[int, ...]) -> tuple[str, ...]:
        starts = range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS)
        blocks = (array("I", tokens[start : start + BLOCK_TOKENS]) for start in starts)
        return tuple(self._digest(block.tobytes()) for block in blocks)

    def _hide(self, key: str) -> str:
        return self._digest(key.encode())

    def _digest(self, data: bytes) -> str:
        return hashlib.blake2b(data, key=self._secret, digest_size=8).hexdigest()
