"""What the speculator needs of anything that guesses tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from lorakit.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class DraftKind:
    """A kind of guess, such as one from a match of five tokens.

    Each request learns how often each kind is accepted, and starts from `prior_acceptance`.
    """

    id: int
    prior_acceptance: float


class Drafter(Protocol):
    name: str
    round_cost: float  # a first estimate of what one more guess takes, in steps of the main model

    def next_kind(self, sequence: Sequence) -> DraftKind | None:
        """The kind of draft that it could make for this sequence now, if any. Must be cheap."""

    def propose(
        self,
        lengths: Mapping[Sequence, int],
        may_stop_early: bool,
    ) -> dict[Sequence, list[int]]:
        """Up to that many tokens for each sequence. `next_kind` has just been asked about each."""

    def release(self, sequence: Sequence) -> None: ...

    def clear_cache(self) -> None: ...
