"""Finds the earlier request whose tokens are most like a prompt's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lorakit.base.events import AdmitEvent, FinishEvent
from lorakit.tracing.redaction import RedactedAdmitEvent, RedactedFinishEvent

# Token ids or, in a trace without text, a fingerprint for each block.
Units: TypeAlias = Sequence[int | str]

# Fewer tokens in a row than this are shared by chance, or are only a start token.
_TELLING_TOKENS = 4
_MOST_COMPARED_IN_FULL = 64


@dataclass(frozen=True)
class Likeness:
    """How an earlier request compares with the one being explained."""

    admit: AdmitEvent
    units: Units  # its prompt, and as much of its answer as it computed
    shared_tokens: int  # at the start. Whole blocks, in a trace without text
    ended: bool  # it has nothing beyond the shared tokens
    same_cache: bool  # it had the same adapter weights and salt
    other_image: bool = False  # what ends the shared tokens is another image

    @property
    def telling(self) -> bool:
        return self.other_image or self.shared_tokens >= _TELLING_TOKENS


def units_of(admit: AdmitEvent, finish: FinishEvent | None = None) -> Units:
    if isinstance(admit, RedactedAdmitEvent):
        return admit.fingerprints + (finish.fingerprints if isinstance(finish, RedactedFinishEvent) else ())
    return admit.prompt_token_ids + (finish.token_ids[:-1] if finish else ())  # the last is never computed


def _images(admit: AdmitEvent) -> set[tuple[int, str]]:
    return set(zip(admit.image_positions, admit.image_digests, strict=False))


class Prompt:
    def __init__(self, admit: AdmitEvent, block_tokens: int) -> None:
        self._admit = admit
        self._units = units_of(admit)
        self._block_tokens = block_tokens
        self._unit_tokens = block_tokens if isinstance(admit, RedactedAdmitEvent) else 1

    def compare(self, admit: AdmitEvent, finish: FinishEvent | None) -> Likeness:
        units = units_of(admit, finish)
        pairs = enumerate(zip(self._units, units, strict=False))
        shared = next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(units), len(self._units)))
        same_cache = (admit.adapter_version, admit.salt) == (self._admit.adapter_version, self._admit.salt)
        parting = min((position for position, _ in _images(self._admit) ^ _images(admit)), default=math.inf)
        if parting < shared * self._unit_tokens:
            return Likeness(admit, units, int(parting), False, same_cache, other_image=True)
        return Likeness(admit, units, shared * self._unit_tokens, shared == len(units), same_cache)

    def nearest(self, earlier: list[Likeness]) -> Likeness | None:
        """Of those that match up to the missed block: one that is alike again after it, or else the best match."""
        reaching = [each for each in reversed(earlier) if each.shared_tokens >= self._admit.cached_tokens]
        reaching.sort(key=lambda each: (each.telling, each.same_cache, each.shared_tokens), reverse=True)
        if twin := next(filter(self.rest_is_alike, reaching[:_MOST_COMPARED_IN_FULL]), None):
            return twin
        return reaching[0] if reaching and reaching[0].telling else None

    def rest_is_alike(self, other: Likeness) -> bool:
        """Whether a block or more follows the first difference, and most of it is in both."""
        start = other.shared_tokens // self._unit_tokens
        if (len(self._units) - start - 1) * self._unit_tokens < self._block_tokens:
            return False
        ours, theirs = self._runs(self._units[start:]), self._runs(other.units[start:])
        return len(ours & theirs) * 2 > len(ours)

    def _runs(self, units: Units) -> set[Units]:
        length = max(1, _TELLING_TOKENS // self._unit_tokens)
        return {units[start : start + length] for start in range(len(units) - length + 1)}
