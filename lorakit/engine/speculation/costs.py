"""Learns what a step costs for its number of rows, and chooses the draft lengths that pay."""

import math
from collections.abc import Mapping
from typing import TypeVar

# Below this, a gain could be an error of the estimates.
_LEAST_GAIN = 1.04

_Key = TypeVar("_Key")


class StepCosts:
    """Rows are nearly free while the weights stream from memory, and cost their arithmetic past a knee.

    Only that shape is kept, learnt from pairs of neighbouring steps, so a machine's drift cannot mislead it.
    """

    def __init__(self, round_cost: float) -> None:
        self.knee = 4.0
        self.round_cost = round_cost  # of one guess by the drafter, as a share of a one-row step
        self._last: tuple[int, float] | None = None

    def of(self, rows: int) -> float:
        return math.hypot(1, rows / self.knee)

    def is_saturated(self, rows: int) -> bool:
        """Whether even guesses that were all right could gain nothing."""
        return self.knee * self.of(rows) / rows < _LEAST_GAIN

    def observe_step(self, rows: int, seconds: float) -> None:
        last, self._last = self._last, (rows, seconds)
        if last and last[0] != rows and min(seconds, last[1]) > 0:
            surprise = math.log(seconds / last[1] * self.of(last[0]) / self.of(rows))
            leverage = self.of(last[0]) ** -2 - self.of(rows) ** -2  # how fast that ratio falls as the knee rises
            self.knee = min(max(self.knee * math.exp(-0.3 * _within(surprise, -0.5, 0.5) * leverage), 1.0), 256.0)

    def observe_drafting(self, sequences: int, rounds: int, seconds: float) -> None:
        if self._last and self.round_cost and self._last[1] > 0:
            measured = seconds / (rounds * self.of(sequences)) / (self._last[1] / self.of(self._last[0]))
            # Bounded, since a round that catches up on a prompt is no guide to the next.
            self.round_cost *= _within(measured / self.round_cost, 0.5, 2.0) ** 0.1

    def best_lengths(self, rows: int, room: int, offers: Mapping[_Key, tuple[float, int]]) -> dict[_Key, int]:
        """The lengths with the most expected tokens for their time. An offer is a token's chance, and a limit."""
        guesses = [
            (chance**depth, depth, key) for key, (chance, limit) in offers.items() for depth in range(1, limit + 1)
        ]
        guesses.sort(key=lambda guess: (-guess[0], guess[1]))
        best_rate, best_count = _LEAST_GAIN * rows / self.of(rows), 0
        tokens, rounds, drafting = float(rows), 0, 0
        for count, (chance, depth, _) in enumerate(guesses[:room], 1):
            tokens, rounds, drafting = tokens + chance, max(rounds, depth), drafting + (depth == 1)
            rate = tokens / (self.of(rows + count) + self.round_cost * rounds * self.of(drafting))
            if rate > best_rate:
                best_rate, best_count = rate, count
        return {key: depth for _, depth, key in guesses[:best_count]}


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
