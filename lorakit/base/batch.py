"""The input of one forward pass."""

from dataclasses import dataclass
from typing import Any, TypeAlias

BLOCK_TOKENS = 16

# Results of Backend.pack_adapter with their weights: none for the base model, several for a blend.
Terms: TypeAlias = tuple[tuple[Any, float], ...]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class ImageView:
    """What a span sees in cross-attention: the tokens from `first` to `stop` of a Backend.pack_image_memory."""

    memory: Any
    first: int
    stop: int
    precedes_images: bool = False


@dataclass(frozen=True, slots=True)
class BatchSpan:
    """Neighbouring rows that continue one sequence. Prefill and decode differ only in `rows`."""

    rows: int
    first_position: int
    blocks: tuple[int, ...]
    terms: Terms = ()
    long_rope: bool = False
    rotary: tuple[int, ...] = ()  # with M-RoPE, three positions for each row. Otherwise they are the cache's
    image: ImageView | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    """One row for each token, span after span. Spans on the same adapter stand together."""

    token_ids: tuple[int, ...]
    spans: tuple[BatchSpan, ...]
    logit_rows: tuple[int, ...]
    image_rows: tuple[tuple[int, Any], ...] = ()  # a first row, and a float32 tensor to put there for the embeddings
