"""Guesses that the text goes on as it did the last time that its final tokens appeared."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from lorakit.engine.sequence import Sequence
from lorakit.engine.speculation.drafter import DraftKind

# By the length of the match, longest first. A longer match is more often followed by the same text.
_PRIOR_ACCEPTANCE = {8: 0.85, 5: 0.7, 3: 0.5, 2: 0.3, 1: 0.1}
_KINDS = {length: DraftKind(length, prior) for length, prior in _PRIOR_ACCEPTANCE.items()}


@dataclass
class _NgramIndex:
    """Where each n-gram last ended. The keys are hashes: a collision costs only a bad guess."""

    ends: dict[int, int] = field(default_factory=dict)
    next_end: int = 1  # the first that is not indexed yet
    match_end: int = 0  # of the match that was found last

    def catch_up(self, tokens: list[int]) -> None:
        """Stops short of the last token, so that the text's end cannot match itself."""
        for end in range(self.next_end, len(tokens)):
            for length in _KINDS:
                if length <= end:
                    self.ends[hash(tuple(tokens[end - length : end]))] = end
        self.next_end = len(tokens)


class NgramDrafter:
    name = "ngram"
    round_cost = 0.0

    def __init__(self) -> None:
        self._indexes: dict[Sequence, _NgramIndex] = defaultdict(_NgramIndex)

    def next_kind(self, sequence: Sequence) -> DraftKind | None:
        index = self._indexes[sequence]
        index.catch_up(sequence.tokens)
        for length, kind in _KINDS.items():
            end = index.ends.get(hash(tuple(sequence.tokens[-length:])))
            if end is not None:
                index.match_end = end
                return kind
        return None

    def propose(
        self,
        lengths: Mapping[Sequence, int],
        may_stop_early: bool,
    ) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, length in lengths.items():
            start = self._indexes[sequence].match_end
            following = sequence.tokens[start : start + length]
            # If fewer tokens follow, the match is near the end, and so is a repeating pattern.
            drafts[sequence] = (following * length)[:length]
        return drafts

    def release(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def clear_cache(self) -> None:
        """It keeps nothing beyond a request."""
