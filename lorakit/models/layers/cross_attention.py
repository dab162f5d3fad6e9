"""Layers for a block that attends to a request's images instead of its past.

As in transformers, a request without images skips such a block. Text before its first image
attends to all of the images, but skips the feed-forward layer.
"""

from lorakit.base.batch import Batch
from lorakit.models.layers.attention import AttentionShape
from lorakit.models.layers.block import FeedForward, ResidualStream
from lorakit.models.packing import Packed, Packer


class CrossAttention:
    """Its keys and values are made once for a request, by the vision half of the model."""

    def __init__(
        self,
        packer: Packer,
        module: str,
        shape: AttentionShape,
        *,
        norm: Packed,
        query_norm: Packed,
        gate: float,
    ) -> None:
        self._shape = shape
        self._memory_layer = packer.image_memory.add(shape.kv_heads, shape.head_size)
        self._norm = norm
        self._query = packer.linear({f"{module}.q_proj": shape.query_size}, shape.hidden_size)
        self._query_norm = query_norm
        self._output = packer.linear({f"{module}.o_proj": shape.hidden_size}, shape.query_size)
        self._gate = gate

    def forward(self, stream: ResidualStream, is_last: bool) -> bool:
        if not any(span.image for span in stream.batch.spans):
            return False
        ops = stream.ops
        rows = ops.linear(stream.normalized(self._norm), *self._query)
        ops.normalize(rows, *self._query_norm, 0, self._shape.heads)
        rows = ops.cross_attention(rows, self._memory_layer, self._shape.head_size**-0.5)
        stream.layer_output = ops.linear(rows, *self._output)
        ops.scale_rows(stream.layer_output, _row_gates(stream.batch, self._gate, before_images=True))
        return True


class AfterImages:
    """A feed-forward layer, scaled by a gate, that acts only from a request's first image on."""

    def __init__(self, feed_forward: FeedForward, gate: float) -> None:
        self._feed_forward = feed_forward
        self._gate = gate

    def forward(self, stream: ResidualStream) -> None:
        self._feed_forward.forward(stream)
        gates = _row_gates(stream.batch, self._gate, before_images=False)
        stream.ops.scale_rows(stream.layer_output, gates)


def _row_gates(batch: Batch, gate: float, before_images: bool) -> list[float]:
    """The gate for each row that the layer acts on, and 0 for the others."""
    gates = []
    for span in batch.spans:
        acts = span.image is not None and (before_images or not span.image.precedes_images)
        gates += [gate if acts else 0.0] * span.rows
    return gates
