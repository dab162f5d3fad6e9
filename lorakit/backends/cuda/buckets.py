"""The fixed sizes that graphs are captured for, and how a step is padded to one.

Pure functions on the host.
"""

from dataclasses import dataclass, replace

from lorakit.backends.cuda.pages import Cascade
from lorakit.backends.cuda.tiles import Tiling
from lorakit.base.batch import Batch, BatchSpan

MOST_ROWS = 256
# A token with the longest draft. A graph's attention is tiled for decoding, which would be slow for
# a long prompt.
_MOST_SPAN_ROWS = 65
_MOST_SHARED_READERS = 16
_MOST_TERMS_FOR_BLENDS = 16


@dataclass(frozen=True)
class Bucket:
    """What the buffers of one graph hold.

    A step that needs more of anything runs without a graph.
    """

    rows: int
    pages: int = 2**19
    ranks: int = 384  # at one site: rank 128 on queries, keys and values

    @property
    def terms(self) -> int:
        """Also the number of shrunk rows, which is never below that of terms."""
        return self.rows + min(3 * self.rows, _MOST_TERMS_FOR_BLENDS)

    @property
    def pauses(self) -> int:
        """Room to store the state after each row, to take a snapshot there too, and to end each span."""
        return 3 * self.rows

    @property
    def shared_readers(self) -> int:
        # Fewer readers than rows make FlashInfer choose tall tiles, and a tile is what reads the
        # prefix once.
        return max(1, min(self.rows // 2, _MOST_SHARED_READERS))

    def holds(self, batch: Batch, tiling: Tiling) -> bool:
        pages = sum(max(len(span.blocks), len(span.window_blocks)) for span in batch.spans)
        state_writes = sum(len(span.state.writes) for span in batch.spans if span.state)
        return (
            all(span.rows <= _MOST_SPAN_ROWS for span in batch.spans)
            and len(batch.token_ids) <= self.rows
            and pages + 2 * self.rows <= self.pages
            and state_writes + self.rows <= self.pauses
            and tiling.shrunk_rows <= self.terms
            and tiling.max_ranks <= self.ranks
        )

    def holds_cascade(self, cascade: Cascade) -> bool:
        return len(cascade.shared) <= self.shared_readers

    def pad(self, batch: Batch, padding: BatchSpan) -> Batch:
        """`padding` is one row that touches nothing of any sequence. Every row gets logits."""
        missing = self.rows - len(batch.token_ids)
        return replace(
            batch,
            token_ids=batch.token_ids + (0,) * missing,
            spans=batch.spans + (padding,) * missing,
            logit_rows=tuple(range(self.rows)),
        )


def buckets_up_to(rows: int) -> list[Bucket]:
    """Powers of two. While a step is bound by reading the weights, its padding is nearly free."""
    highest_power = (min(rows, MOST_ROWS) - 1).bit_length()
    return [Bucket(2**power) for power in range(highest_power + 1)]
