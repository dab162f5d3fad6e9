"""Runs the blocks that a family has built. It knows nothing of what is inside them."""

from dataclasses import dataclass

from lorakit.backends.protocol import Pass, Rows
from lorakit.base.batch import Batch
from lorakit.models.layers.block import NO_CAP, Block, ResidualStream
from lorakit.models.layers.layer_inputs import LayerEmbedding
from lorakit.models.packing import Packed, Packer
from lorakit.models.traffic import WeightTraffic


@dataclass(frozen=True)
class DecoderParts:
    """A model's packed parts, in the order in which they run."""

    embedding: Packed
    blocks: tuple[Block, ...]
    final_norm: Packed
    head: Packed
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on what each layer adds to the residual stream
    logit_scale: float = 1.0
    logit_cap: float = NO_CAP  # with a cap, logits become cap * tanh(logit / cap)
    layer_embedding: LayerEmbedding | None = None
    last_writer: int = -1  # the last block that writes to a cache. Later ones compute only the output rows


class Decoder:
    def __init__(self, parts: DecoderParts, packer: Packer) -> None:
        """`packer` is the one that the parts were packed with."""
        self.backend = packer.backend
        self.cache_layout = packer.caches.layout
        self.image_memory_shape = packer.image_memory.shape
        self.modules = packer.modules()
        self.weight_bytes = packer.weight_bytes
        read_bytes = packer.weight_bytes - packer.table_bytes
        self.traffic = WeightTraffic(read_bytes, packer.expert_bytes, packer.active_share)
        self._parts = parts

    def logits(self, ops: Pass, batch: Batch) -> Rows:
        """Write every row's keys and values to the cache, and give [logit rows, vocabulary].

        The result stays on the device. A CUDA graph is a capture of this method.
        """
        return self._head(ops, self._last_hidden_states(ops, batch))

    def logits_and_hidden(self, ops: Pass, batch: Batch) -> tuple[Rows, Rows]:
        rows = self._last_hidden_states(ops, batch)
        indices = range(len(batch.output_rows))
        logit_count = len(batch.logit_rows)
        for_head = ops.select(rows, indices[:logit_count])
        hidden = ops.select(rows, indices[logit_count:])
        return self._head(ops, for_head), hidden

    def _last_hidden_states(self, ops: Pass, batch: Batch) -> Rows:
        """Of the batch's `output_rows`, after the final norm."""
        parts = self._parts
        hidden = ops.embed(parts.embedding.weights, batch.token_ids, parts.embedding.site)
        ops.rescale(hidden, parts.embedding_scale, NO_CAP)
        for first_row, values in batch.image_rows:
            ops.overwrite(hidden, first_row, values[:, : self.modules.hidden_size].contiguous())

        stream = ResidualStream(ops, batch, hidden, parts.residual_scale)
        if parts.layer_embedding:
            stream.layer_inputs = parts.layer_embedding.forward(stream)
        last_writer = parts.blocks[parts.last_writer]
        for block in parts.blocks:
            block.forward(stream, is_last=block is last_writer)

        rows = stream.normalized(parts.final_norm)
        if stream.has_only_output_rows:
            return rows
        return ops.select(rows, batch.output_rows)

    def _head(self, ops: Pass, rows: Rows) -> Rows:
        parts = self._parts
        logits = ops.linear(rows, parts.head.weights, parts.head.site)
        ops.rescale(logits, parts.logit_scale, parts.logit_cap)
        return logits
