"""Finds the earlier request whose tokens are most like a prompt's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lorakit.base.events import AdmitEvent, FinishEvent
from lorakit.tracing.redaction import RedactedAdmitEvent, RedactedFinishEvent

# What is compared: token ids or, in a trace without text, a fingerprint for each block.
Units: TypeAlias = Sequence[int | str]

# Fewer tokens in a row than this are shared by chance, or are only a start token.
_SIGNIFICANT_TOKENS = 4
_MOST_COMPARED_IN_FULL = 64


@dataclass(frozen=True)
class EarlierRequest:
    """An earlier request, and how it compares with the one being explained."""

    admit: AdmitEvent
    units: Units  # its prompt, and as much of its answer as it computed
    shared_tokens: int  # at the start. In a trace without text, whole blocks only
    is_prefix: bool  # it has nothing beyond the shared tokens
    shares_cache: bool  # it had the same adapter weights and the same salt
    differs_by_image: bool  # what ends the shared tokens is another image

    @property
    def is_significant(self) -> bool:
        return self.differs_by_image or self.shared_tokens >= _SIGNIFICANT_TOKENS


class PromptMatcher:
    """Compares the prompt of one admission with earlier requests."""

    def __init__(self, admit: AdmitEvent, block_tokens: int) -> None:
        self._admit = admit
        self._units = _units_of(admit, None)
        self._block_tokens = block_tokens
        self._tokens_per_unit = block_tokens if isinstance(admit, RedactedAdmitEvent) else 1

    def compare(self, admit: AdmitEvent, finish: FinishEvent | None) -> EarlierRequest:
        units = _units_of(admit, finish)
        shared_units = common_prefix_length(self._units, units)
        tokens_alike = shared_units * self._tokens_per_unit
        # Different images fill the same tokens, so a difference there shows only in their digests.
        other_images = _images_of(self._admit) ^ _images_of(admit)
        shared_tokens = min([tokens_alike, *(position for position, _ in other_images)])
        differs_by_image = shared_tokens < tokens_alike
        same_weights = admit.adapter_version == self._admit.adapter_version
        return EarlierRequest(
            admit=admit,
            units=units,
            shared_tokens=shared_tokens,
            is_prefix=shared_units == len(units) and not differs_by_image,
            shares_cache=same_weights and admit.salt == self._admit.salt,
            differs_by_image=differs_by_image,
        )

    def nearest(self, earlier: list[EarlierRequest]) -> EarlierRequest | None:
        """The best of those that match up to the missed block.

        One that is alike again after the difference goes first: it is most likely the same prompt.
        """
        matched_tokens = self._admit.cached_tokens + self._admit.stranded_tokens
        candidates = [each for each in reversed(earlier) if each.shared_tokens >= matched_tokens]
        candidates.sort(key=_rank, reverse=True)
        for candidate in candidates[:_MOST_COMPARED_IN_FULL]:
            if self.rest_is_alike(candidate):
                return candidate
        if candidates and candidates[0].is_significant:
            return candidates[0]
        return None

    def rest_is_alike(self, other: EarlierRequest) -> bool:
        """Whether a block or more follows the first difference, and most of it is in both."""
        difference = other.shared_tokens // self._tokens_per_unit
        units_after = len(self._units) - difference - 1
        if units_after * self._tokens_per_unit < self._block_tokens:
            return False
        ours = self._ngrams(self._units[difference:])
        theirs = self._ngrams(other.units[difference:])
        return len(ours & theirs) * 2 > len(ours)

    def _ngrams(self, units: Units) -> set[Units]:
        length = max(1, _SIGNIFICANT_TOKENS // self._tokens_per_unit)
        return {units[start : start + length] for start in range(len(units) - length + 1)}


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _rank(request: EarlierRequest) -> tuple[bool, bool, int]:
    return request.is_significant, request.shares_cache, request.shared_tokens


def _units_of(admit: AdmitEvent, finish: FinishEvent | None) -> Units:
    if isinstance(admit, RedactedAdmitEvent):
        if isinstance(finish, RedactedFinishEvent):
            return admit.fingerprints + finish.fingerprints
        return admit.fingerprints
    if finish:
        return admit.prompt_token_ids + finish.token_ids[:-1]  # the last is never computed
    return admit.prompt_token_ids


def _images_of(admit: AdmitEvent) -> set[tuple[int, str]]:
    return set(zip(admit.image_positions, admit.image_digests, strict=False))
