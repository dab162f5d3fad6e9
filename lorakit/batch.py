"""The input of one forward pass."""

from dataclasses import dataclass
from typing import Any

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class BatchSpan:
    """Neighbouring rows that continue one sequence. Prefill and decode differ only in `rows`."""

    rows: int
    first_position: int
    blocks: tuple[int, ...]
    # Results of Backend.pack_adapter with their weights: none for the base model, several for a blend.
    terms: tuple[tuple[Any, float], ...] = ()
    long_rope: bool = False


@dataclass(frozen=True, slots=True)
class Batch:
    """One row for each token, span after span. Spans on the same adapter stand together."""

    token_ids: tuple[int, ...]
    spans: tuple[BatchSpan, ...]
    logit_rows: tuple[int, ...]
