"""What the speculator needs of anything that guesses tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from lorakit.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Prospect:
    """A kind of guess. Each request learns how often each kind is right, starting from `chance`."""

    kind: int
    chance: float


class Drafter(Protocol):
    name: str
    round_cost: float  # a first estimate of what one more guess takes, in steps of the main model

    def prospect(self, sequence: Sequence) -> Prospect | None:
        """What it could offer this sequence now, if anything. Must be cheap."""

    def propose(self, lengths: Mapping[Sequence, int], may_stop_early: bool) -> dict[Sequence, list[int]]:
        """Up to that many tokens for each sequence that it has just given a prospect."""

    def release(self, sequence: Sequence) -> None: ...

    def clear_cache(self) -> None: ...
