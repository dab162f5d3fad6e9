"""From a batch's spans to one value for each row, or each cached token. Computed on the host."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lorakit.base.batch import BLOCK_TOKENS, BatchSpan, Terms

_T = TypeVar("_T")


def row_terms(spans: Sequence[BatchSpan]) -> list[Terms]:
    return [span.terms for span in spans for _ in range(span.rows)]


def row_positions(spans: Sequence[BatchSpan]) -> list[int]:
    return [span.first_position + row for span in spans for row in range(span.rows)]


def row_long_rope(spans: Sequence[BatchSpan]) -> list[bool]:
    return [span.long_rope for span in spans for _ in range(span.rows)]


def row_lookahead(spans: Sequence[BatchSpan]) -> list[int]:
    """How many later tokens each row sees, in a layer that looks ahead."""
    return [later * span.bidirectional for span in spans for later in reversed(range(span.rows))]


def rotary_positions(spans: Sequence[BatchSpan]) -> NDArray[np.int64]:
    """[rows, 3]. Without M-RoPE, each of the three is the row's position in its sequence."""
    positions: list[int] = []
    for span in spans:
        positions += span.rotary or [span.first_position + index // 3 for index in range(3 * span.rows)]
    return np.array(positions).reshape(-1, 3)


def first_seen(span: BatchSpan, window: int) -> int:
    """The position of the earliest token that any of the span's rows sees. A `window` of 0 is none."""
    return max(0, span.first_position + 1 - window) if window else 0


def slots_of(span: BatchSpan, window: int = 0) -> NDArray[np.int64]:
    """Where layers with this window keep each token of the span's past that it sees, and then each of its rows."""
    blocks = np.array(span.window_blocks if window else span.blocks, np.int64)
    positions = np.arange(first_seen(span, window), span.first_position + span.rows)
    slots: NDArray[np.int64] = blocks[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    return slots


def span_rows(spans: Sequence[BatchSpan]) -> Iterator[tuple[slice, BatchSpan]]:
    """Each span, after its rows of the batch."""
    start = 0
    for span in spans:
        yield slice(start, start + span.rows), span
        start += span.rows


def equal_runs(values: Sequence[_T]) -> Iterator[tuple[slice, _T]]:
    """Each run of neighbouring rows with the same value, and that value."""
    start = 0
    for value, run in groupby(values):
        stop = start + len(list(run))
        yield slice(start, stop), value
        start = stop
