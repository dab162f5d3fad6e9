"""From the timed requests to figures, as plain data for JSON and as tables."""

import statistics
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, TypeAlias

from rich.console import Group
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
        "adapters": {
            adapter: {"answered": count, **_latencies([sample for sample in answered if sample.adapter == adapter])}
            for adapter, count in Counter(sample.adapter for sample in answered).most_common()
        },
        "errors": dict(Counter(sample.error for sample in samples if sample.error is not None).most_common()),
    }


def _total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))


def _latencies(samples: list[Sample]) -> Summary:
    timed = [sample for sample in samples if sample.arrivals]
    rests = [(sample.ended - sample.arrivals[0], sample.usage.new_tokens or 0) for sample in timed]
    return {
        "first_token_seconds": _spread([sample.arrivals[0] - sample.started for sample in timed]),
        # Not from the gaps, since a chunk may hold several tokens.
        "per_token_seconds": _spread([seconds / (count - 1) for seconds, count in rests if count > 1]),
        "between_chunks_seconds": _spread([late - early for each in timed for early, late in pairwise(each.arrivals)]),
        "total_seconds": _spread([sample.ended - sample.started for sample in samples]),
    }


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    cuts = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return dict(zip(_STATISTICS, (statistics.fmean(values), cuts[49], cuts[89], cuts[98], max(values)), strict=True))


def draw(summary: Summary) -> Group:
    latencies = _table("Milliseconds", *_STATISTICS)
    for name, label in _LATENCIES.items():
        latencies.add_row(label, *(_milliseconds(summary[name], statistic) for statistic in _STATISTICS))
    adapters = _table("Adapter", "answered", "first token p50", "p99", "whole p50", "p99")
    for adapter, own in summary["adapters"].items():
        spreads = own["first_token_seconds"], own["total_seconds"]
        cells = (_milliseconds(spread, statistic) for spread in spreads for statistic in ("p50", "p99"))
        adapters.add_row(Text(harmless(adapter)), str(own["answered"]), *cells)
    errors = [Text(harmless(f"{count} failed: {error}"), "red") for error, count in summary["errors"].items()]
    by_adapter: list[str | Table] = ["", adapters] if adapters.row_count > 1 else []
    return Group(*map(Text, _headlines(summary)), *errors[:_MOST_ERRORS_SHOWN], "", latencies, *by_adapter)


def _headlines(summary: Summary) -> list[str]:
    counts = f"{summary['answered']} answered and {summary['failed']} failed in {summary['seconds']:.2f} s"
    speed = "" if summary["new_tokens"] is None else f", {summary['new_tokens_per_second']:.1f} new tokens/s"
    told = (kind for kind in ("prompt", "cached", "new") if summary[f"{kind}_tokens"] is not None)
    tokens = ", ".join(f"{summary[f'{kind}_tokens']} {kind}" for kind in told) or "the server does not count them"
    return [f"{counts}: {summary['requests_per_second']:.2f} requests/s{speed}", f"Tokens: {tokens}"]


def _table(first: str, *figures: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in figures), box=None, pad_edge=False)


def _milliseconds(spread: dict[str, float] | None, statistic: str) -> str:
    return f"{1000 * spread[statistic]:.1f}" if spread else "-"
