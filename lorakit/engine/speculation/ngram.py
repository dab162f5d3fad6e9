"""Guesses that the text goes on as it did the last time that its final tokens appeared."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lorakit.engine.sequence import Sequence
from lorakit.engine.speculation.drafter import Prospect

# By the length of the match, longest first. The chances are only where each request starts from.
_PROSPECTS = (Prospect(8, 0.85), Prospect(5, 0.7), Prospect(3, 0.5), Prospect(2, 0.3), Prospect(1, 0.1))


@dataclass
class _Index:
    """Where each run of tokens last ended. Keyed by hash, since a collision costs only a bad guess."""

    ends: dict[int, int] = field(default_factory=dict)
    indexed: int = 1
    match_end: int = 0

    def catch_up(self, tokens: list[int]) -> None:
        """Stops short of the last token, so that the text's end cannot match itself."""
        for end in range(self.indexed, len(tokens)):
            for prospect in _PROSPECTS:
                if prospect.kind <= end:
                    self.ends[hash(tuple(tokens[end - prospect.kind : end]))] = end
        self.indexed = len(tokens)


class NgramDrafter:
    name = "ngram"
    round_cost = 0.0

    def __init__(self) -> None:
        self._indexes: dict[Sequence, _Index] = {}

    def prospect(self, sequence: Sequence) -> Prospect | None:
        index = self._indexes.get(sequence) or self._indexes.setdefault(sequence, _Index())
        index.catch_up(sequence.tokens)
        for prospect in _PROSPECTS:
            if end := index.ends.get(hash(tuple(sequence.tokens[-prospect.kind :]))):
                index.match_end = end
                return prospect
        return None

    def propose(self, lengths: Mapping[Sequence, int], may_stop_early: bool) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, length in lengths.items():
            start = self._indexes[sequence].match_end
            following = sequence.tokens[start : start + length]
            drafts[sequence] = (following * length)[:length]  # a match near the end is a repeating pattern
        return drafts

    def release(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def clear_cache(self) -> None:
        """It keeps nothing beyond a request."""
