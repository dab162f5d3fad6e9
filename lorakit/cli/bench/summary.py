"""From the timed requests to figures, as plain data for JSON and as tables."""

import statistics
from collections import Counter
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import Any, TypeAlias

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from lorakit.cli.bench.load import Sample
from lorakit.cli.terminal import harmless

Summary: TypeAlias = dict[str, Any]

_LATENCIES = {
    "first_token_seconds": "First token",
    "per_token_seconds": "Each later token",
    "between_chunks_seconds": "Between chunks",
    "total_seconds": "Whole request",
}
_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_MOST_ERRORS_SHOWN = 5


def summarise(samples: list[Sample]) -> Summary:
    """Failed requests count towards the time, and towards no other figure."""
    answered = [sample for sample in samples if sample.error is None]
    seconds = max(sample.ended for sample in samples) - min(sample.started for sample in samples)
    new_tokens = _total(sample.usage.new_tokens for sample in answered)
    errors = Counter(sample.error for sample in samples if sample.error is not None)
    return {
        "answered": len(answered),
        "failed": len(samples) - len(answered),
        "seconds": seconds,
        "prompt_tokens": _total(sample.usage.prompt_tokens for sample in answered),
        "cached_tokens": _total(sample.usage.cached_tokens for sample in answered),
        "new_tokens": new_tokens,
        "requests_per_second": len(answered) / seconds,
        "new_tokens_per_second": None if new_tokens is None else new_tokens / seconds,
        **_latencies(answered),
        "adapters": _by_adapter(answered),
        "errors": dict(errors.most_common()),
    }


def _total(counts: Iterable[int | None]) -> int | None:
    """None unless the target told every count."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def _by_adapter(samples: list[Sample]) -> Summary:
    """The busiest first."""
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.adapter, []).append(sample)
    ordered = sorted(groups.items(), key=lambda item: -len(item[1]))
    return {adapter: {"answered": len(group), **_latencies(group)} for adapter, group in ordered}


def _latencies(samples: list[Sample]) -> Summary:
    first_token = []
    per_token = []
    between_chunks: list[float] = []
    for sample in samples:
        if not sample.arrivals:
            continue
        first_token.append(sample.arrivals[0] - sample.started)
        between_chunks += (late - early for early, late in pairwise(sample.arrivals))
        later_tokens = (sample.usage.new_tokens or 0) - 1
        if later_tokens > 0:  # not from the gaps, since a chunk may hold several tokens
            per_token.append((sample.ended - sample.arrivals[0]) / later_tokens)
    return {
        "first_token_seconds": _spread(first_token),
        "per_token_seconds": _spread(per_token),
        "between_chunks_seconds": _spread(between_chunks),
        "total_seconds": _spread([sample.ended - sample.started for sample in samples]),
    }


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    if len(values) == 1:  # which has no quantiles
        return dict.fromkeys(_STATISTICS, values[0])
    percentiles = statistics.quantiles(values, n=100, method="inclusive")
    return {
        "mean": statistics.fmean(values),
        "p50": percentiles[49],
        "p90": percentiles[89],
        "p99": percentiles[98],
        "max": max(values),
    }


def draw(summary: Summary) -> Group:
    parts: list[RenderableType] = [Text(_speed_line(summary)), Text(_tokens_line(summary))]
    for error, count in islice(summary["errors"].items(), _MOST_ERRORS_SHOWN):
        parts.append(Text(harmless(f"{count} failed: {error}"), "red"))
    parts += ["", _latency_table(summary)]
    if len(summary["adapters"]) > 1:
        parts += ["", _adapter_table(summary)]
    return Group(*parts)


def _speed_line(summary: Summary) -> str:
    line = f"{summary['answered']} answered and {summary['failed']} failed in {summary['seconds']:.2f} s"
    line += f": {summary['requests_per_second']:.2f} requests/s"
    if summary["new_tokens"] is not None:
        line += f", {summary['new_tokens_per_second']:.1f} new tokens/s"
    return line


def _tokens_line(summary: Summary) -> str:
    counts = {kind: summary[f"{kind}_tokens"] for kind in ("prompt", "cached", "new")}
    known = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count is not None)
    return f"Tokens: {known or 'the server does not count them'}"


def _latency_table(summary: Summary) -> Table:
    table = _table("Milliseconds", *_STATISTICS)
    for name, label in _LATENCIES.items():
        table.add_row(label, *(_milliseconds(summary[name], statistic) for statistic in _STATISTICS))
    return table


def _adapter_table(summary: Summary) -> Table:
    table = _table("Adapter", "answered", "first token p50", "p99", "whole p50", "p99")
    for adapter, figures in summary["adapters"].items():
        table.add_row(
            Text(harmless(adapter)),
            str(figures["answered"]),
            _milliseconds(figures["first_token_seconds"], "p50"),
            _milliseconds(figures["first_token_seconds"], "p99"),
            _milliseconds(figures["total_seconds"], "p50"),
            _milliseconds(figures["total_seconds"], "p99"),
        )
    return table


def _table(first: str, *figures: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in figures), box=None, pad_edge=False)


def _milliseconds(spread: dict[str, float] | None, statistic: str) -> str:
    return f"{1000 * spread[statistic]:.1f}" if spread else "-"
