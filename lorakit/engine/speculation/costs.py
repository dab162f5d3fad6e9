"""Learns what a step costs for its number of rows, and chooses the draft lengths that pay."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

# Below this, a gain could be an error of the estimates.
_LEAST_GAIN = 1.04
_KNEE_LEARNING_RATE = 0.3
_ROUND_COST_LEARNING_RATE = 0.1

_Key = TypeVar("_Key")


class DraftEstimate(NamedTuple):
    acceptance: float  # the chance that a guess is right, if those before it are
    max_length: int


class _TimedStep(NamedTuple):
    rows: int
    seconds: float


class StepCosts:
    """A step's first rows are nearly free, since it waits for the weights to stream from memory.

    Past a knee, each row costs its arithmetic. Only the place of that knee is kept. It is learnt
    from pairs of neighbouring steps, so a machine whose speed drifts cannot mislead it.

    In a mixture of experts, more rows also read more weights. `traffic` says how many, relative to one row.
    """

    def __init__(self, round_cost: float, traffic: Callable[[int], float] = lambda rows: 1.0) -> None:
        self.knee = 4.0  # in rows
        self.round_cost = round_cost  # of one guess by the drafter, as a share of a one-row step
        self._traffic = traffic
        self._last_step: _TimedStep | None = None

    def cost(self, rows: int) -> float:
        """Relative to a step that only reads the weights for one row."""
        return math.hypot(self._traffic(rows), rows / self.knee)

    def is_saturated(self, rows: int) -> bool:
        """Whether even guesses that were all right could gain nothing."""
        return self.knee * self.cost(rows) / rows < _LEAST_GAIN

    def observe_step(self, rows: int, seconds: float) -> None:
        last = self._last_step
        self._last_step = _TimedStep(rows, seconds)
        if last is None or last.rows == rows or min(seconds, last.seconds) <= 0:
            return
        expected_ratio = self.cost(rows) / self.cost(last.rows)
        error = _clamp(math.log(seconds / last.seconds / expected_ratio), -0.5, 0.5)
        # How fast the expected ratio falls as the knee rises, both on a log scale.
        slope = self._arithmetic_share(rows) - self._arithmetic_share(last.rows)
        knee = self.knee * math.exp(-_KNEE_LEARNING_RATE * error * slope)
        self.knee = _clamp(knee, 1.0, 256.0)

    def observe_drafting(self, sequences: int, rounds: int, seconds: float) -> None:
        last = self._last_step
        if last is None or last.seconds <= 0 or not self.round_cost:
            return
        round_seconds = seconds / (rounds * self.cost(sequences))
        step_seconds = last.seconds / self.cost(last.rows)
        # Bounded, since a round that catches up on a prompt is no guide to the next.
        correction = _clamp(round_seconds / step_seconds / self.round_cost, 0.5, 2.0)
        self.round_cost *= correction**_ROUND_COST_LEARNING_RATE

    def best_lengths(
        self,
        rows: int,
        spare_rows: int,
        estimates: Mapping[_Key, DraftEstimate],
    ) -> dict[_Key, int]:
        """The draft lengths that give a step of `rows` the most expected tokens for its time."""
        # Each possible guess, as its chance of being kept, its depth in the draft, and its owner.
        guesses = []
        for key, (acceptance, max_length) in estimates.items():
            guesses += [(acceptance**depth, depth, key) for depth in range(1, max_length + 1)]
        guesses.sort(key=lambda guess: (-guess[0], guess[1]))

        # Take them one by one, likeliest first, and remember where the rate was highest.
        best_rate = _LEAST_GAIN * rows / self.cost(rows)
        best_count = 0
        expected_tokens = float(rows)
        rounds = 0
        drafted_sequences = 0
        for count, (chance, depth, _) in enumerate(guesses[:spare_rows], start=1):
            expected_tokens += chance
            rounds = max(rounds, depth)
            if depth == 1:
                drafted_sequences += 1
            drafting_cost = self.round_cost * rounds * self.cost(drafted_sequences)
            rate = expected_tokens / (self.cost(rows + count) + drafting_cost)
            if rate > best_rate:
                best_rate = rate
                best_count = count
        # A sequence's guesses are in the order of depth, so its deepest one is the one that stays.
        return {key: depth for _, depth, key in guesses[:best_count]}

    def _arithmetic_share(self, rows: int) -> float:
        return (rows / self.knee / self.cost(rows)) ** 2


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
