"""The input of one forward pass."""

from dataclasses import dataclass
from typing import Any, TypeAlias

BLOCK_TOKENS = 16
NO_BLOCK = -1  # stands for a block that has left the sliding window

# The terms of a weighted sum of adapters: each is a result of Backend.pack_adapter, and its weight.
# There are none for the base model, and several for a blend.
Terms: TypeAlias = tuple[tuple[Any, float], ...]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class ImageView:
    """What a span sees in cross-attention: the tokens of `memory` from `first` to `stop`."""

    memory: Any  # from Backend.pack_image_memory
    first: int
    stop: int
    precedes_images: bool = False


@dataclass(frozen=True, slots=True)
class StateSlots:
    """Where a span's recurrent state comes from, and where it goes.

    A span may write the slot that it reads. No other span of the batch uses a slot that it writes.
    """

    read: int | None  # None at the start of a sequence, where the state is zero
    # Each is a count of the span's rows, ascending, and the slot for the state after those rows.
    writes: tuple[tuple[int, int], ...]


@dataclass(eq=False, slots=True)
class OwnCache:
    """Where a model that cannot use the paged cache keeps what it remembers of one sequence.

    The sequence holds it by a plain reference, and empties it when it gives up its blocks.
    """

    contents: Any = None


@dataclass(frozen=True, slots=True)
class BatchSpan:
    """Neighbouring rows that continue one sequence. Prefill and decode differ only in `rows`."""

    rows: int
    first_position: int
    blocks: tuple[int, ...]  # the sequence's, in the KV cache
    terms: Terms = ()
    long_rope: bool = False
    # With M-RoPE, three positions for each row. Otherwise a row turns by its place in the sequence.
    rotary: tuple[int, ...] = ()
    image: ImageView | None = None
    window_blocks: tuple[int, ...] = ()  # as `blocks`, for the layers with a sliding window
    state: StateSlots | None = None
    bidirectional: bool = False  # in layers that look ahead, each row also sees the later ones of this span
    own_cache: OwnCache | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    """One row for each token, span after span. Spans on the same adapter stand together."""

    token_ids: tuple[int, ...]
    spans: tuple[BatchSpan, ...]
    logit_rows: tuple[int, ...]
    # Each is a first row, and a float32 tensor that replaces the embeddings from there on.
    # Any columns beyond the model's width are features that its first blocks add.
    image_rows: tuple[tuple[int, Any], ...] = ()
    # Those whose last hidden states are wanted, to classify or to embed. They skip the head.
    hidden_rows: tuple[int, ...] = ()

    @property
    def output_rows(self) -> tuple[int, ...]:
        """The rows that go on after the last attention."""
        return self.logit_rows + self.hidden_rows
