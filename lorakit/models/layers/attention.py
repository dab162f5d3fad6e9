"""Causal self-attention over the paged KV cache."""

from dataclasses import dataclass

import torch

from lorakit.backends.protocol import AttentionStyle, Pass, Rows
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


class AttentionOutput:
    """The projection of the heads' results, and the norm that some families have after it."""

    def __init__(self, packer: Packer, module: str, shape: AttentionShape, bias: bool, norm: Packed | None) -> None:
        self._projection = packer.linear({module: shape.hidden_size}, shape.query_size, bias)
        self._norm = norm

    def forward(self, stream: ResidualStream, rows: Rows) -> None:
        stream.layer_output = stream.ops.linear(rows, *self._projection)
        if self._norm:
            stream.ops.normalize(stream.layer_output, *self._norm, 0, 1)


class SelfAttention:
    """`head_norms` act on each head of the queries and keys, and `output_norm` on the result.

    A subclass may change what it projects to (`projections`), and what it does with that (`mix`).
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
        output_name: str = "o_proj",
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.shape = shape
        self.style = packer.attention(style)
        self.cache_layer = packer.caches.add_attention(shape.kv_heads, shape.head_size, style.window)
        projections = {f"{module}.{name}": outputs for name, outputs in self.projections().items()}
        self.qkv = packer.linear(projections, shape.hidden_size, qkv_bias)
        self._norm = norm
        self._head_norms = head_norms
        self._sinks = None if sinks is None else packer.backend.pack_sinks(sinks)
        self._output = AttentionOutput(packer, f"{module}.{output_name}", shape, output_bias, output_norm)

    def projections(self) -> dict[str, int]:
        """The modules that make up `qkv`, each with its number of outputs."""
        return {"q_proj": self.shape.query_size, "k_proj": self.shape.key_size, "v_proj": self.shape.key_size}

    def forward(self, stream: ResidualStream, is_last: bool) -> bool:
        rows = self.mix(stream.ops, stream.normalized(self._norm))
        if is_last:  # nothing reads the other rows, now that their keys and values are stored
            rows = stream.keep_output_rows(rows)
        self._output.forward(stream, rows)
        return True

    def mix(self, ops: Pass, inputs: Rows) -> Rows:
        """From the normalised stream to the heads' results."""
        return self.attend(ops, ops.linear(inputs, *self.qkv))

    def attend(self, ops: Pass, rows: Rows) -> Rows:
        """Each row has its queries, then its keys, then its values."""
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            ops.normalize(rows, *query_norm, 0, self.shape.heads)
            ops.normalize(rows, *key_norm, self.shape.heads, self.shape.kv_heads)
        return ops.attention(rows, self.cache_layer, self.style, self._sinks)


class FusedAttention(SelfAttention):
    """The checkpoint has one qkv_proj in the place of q_proj, k_proj and v_proj."""

    def projections(self) -> dict[str, int]:
        return {"qkv_proj": sum(super().projections().values())}
