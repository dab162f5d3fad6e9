"""Timing on machines that drift: compare only within a run, and give the spread with the median."""

import statistics
import time
from collections.abc import Callable

from lorakit import Completion

MEBIBYTE = 2**20


def seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def token_seconds(answer: Completion) -> float:
    """For each token after the first."""
    return (answer.total_seconds - answer.first_token_seconds) / (len(answer.token_ids) - 1)


def interleaved(
    first: Callable[[int], float], second: Callable[[int], float], pairs: int
) -> tuple[list[float], list[float]]:
    """Each side's figure for each pair, whose number it is given. The sides take turns to go first."""
    first_figures: list[float] = []
    second_figures: list[float] = []
    for pair in range(pairs):
        sides = [(first, first_figures), (second, second_figures)]
        for measure, figures in reversed(sides) if pair % 2 else sides:
            figures.append(measure(pair))
    return first_figures, second_figures


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def differences(larger: list[float], smaller: list[float]) -> list[float]:
    return [one - other for one, other in zip(larger, smaller, strict=True)]


def report(label: str, figures: list[float], unit: str) -> None:
    spread = f"{min(figures):.3f} to {max(figures):.3f}, of {len(figures)}"
    print(f"{label:44} {statistics.median(figures):9.3f} {unit}  ({spread})", flush=True)
