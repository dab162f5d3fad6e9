"""Attention to the keys and values that an earlier layer has stored."""

from lorakit.models.layers.attention import AttentionOutput, SelfAttention
from lorakit.models.layers.block import ResidualStream
from lorakit.models.packing import Packed, Packer


class SharedAttention:
    """It has the heads and the style of its `source`, and takes no room in the cache.

    It must come after the last block that writes to the cache, and so sees only the output rows.
    """

    def __init__(
        self,
        packer: Packer,
        module: str,
        source: SelfAttention,
        *,
        norm: Packed,
        query_norm: Packed,
        output_norm: Packed,
        bias: bool,
    ) -> None:
        shape = source.shape
        self._source = source
        self._norm = norm
        self._query = packer.linear({f"{module}.q_proj": shape.query_size}, shape.hidden_size, bias)
        self._query_norm = query_norm
        self._output = AttentionOutput(packer, f"{module}.o_proj", shape, bias, output_norm)

    def forward(self, stream: ResidualStream, is_last: bool) -> bool:
        assert stream.has_only_output_rows
        ops = stream.ops
        source = self._source
        queries = ops.linear(stream.normalized(self._norm), *self._query)
        ops.normalize(queries, *self._query_norm, 0, source.shape.heads)
        rows = ops.shared_attention(queries, stream.batch.output_rows, source.cache_layer, source.style)
        self._output.forward(stream, rows)
        return True
