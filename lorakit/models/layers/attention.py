"""Causal self-attention over the paged KV cache."""

from dataclasses import dataclass

from lorakit.backends.protocol import AttentionStyle
from lorakit.models.layers.block import ResidualStream
from lorakit.models.packing import Packed, Packer


@dataclass(frozen=True)
class AttentionShape:
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def query_size(self) -> int:
        return self.heads * self.head_size

    @property
    def key_size(self) -> int:
        return self.kv_heads * self.head_size


class SelfAttention:
    """`head_norms` act on each head of the queries and keys, and `output_norm` on the result.

    If it is `fused`, the checkpoint has one qkv_proj in the place of q_proj, k_proj and v_proj.
    """

    def __init__(
        self,
        packer: Packer,
        module: str,
        shape: AttentionShape,
        style: AttentionStyle,
        *,
        norm: Packed,
        head_norms: tuple[Packed, Packed] | None = None,
        output_norm: Packed | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        fused: bool = False,
        output_name: str = "o_proj",
    ) -> None:
        projections = {
            f"{module}.q_proj": shape.query_size,
            f"{module}.k_proj": shape.key_size,
            f"{module}.v_proj": shape.key_size,
        }
        if fused:
            projections = {f"{module}.qkv_proj": sum(projections.values())}
        self._shape = shape
        self._style = packer.attention(style)
        self._cache_layer = packer.caches.add_attention(shape.kv_heads, shape.head_size, style.window)
        self._norm = norm
        self._qkv = packer.linear(projections, shape.hidden_size, qkv_bias)
        self._head_norms = head_norms
        output = {f"{module}.{output_name}": shape.hidden_size}
        self._output = packer.linear(output, shape.query_size, output_bias)
        self._output_norm = output_norm

    def forward(self, stream: ResidualStream, is_last: bool) -> bool:
        ops = stream.ops
        rows = ops.linear(stream.normalized(self._norm), *self._qkv)
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            ops.normalize(rows, *query_norm, 0, self._shape.heads)
            ops.normalize(rows, *key_norm, self._shape.heads, self._shape.kv_heads)
        rows = ops.attention(rows, self._cache_layer, self._style)
        if is_last:  # nothing reads the other rows, now that their keys and values are stored
            rows = stream.keep_output_rows(rows)
        stream.layer_output = ops.linear(rows, *self._output)
        if self._output_norm:
            ops.normalize(stream.layer_output, *self._output_norm, 0, 1)
        return True
