"""Self-attention with a norm on each head of the values too."""

from typing import Any

from lorakit.backends.protocol import AttentionStyle, Pass, Rows
from lorakit.models.layers.attention import AttentionShape, SelfAttention
from lorakit.models.packing import Packed, Packer


class NormedValueAttention(SelfAttention):
    def __init__(
        self,
        packer: Packer,
        module: str,
        shape: AttentionShape,
        style: AttentionStyle,
        *,
        value_norm: Packed,
        **options: Any,
    ) -> None:
        super().__init__(packer, module, shape, style, **options)
        self._value_norm = value_norm

    def attend(self, ops: Pass, rows: Rows) -> Rows:
        shape = self.shape
        ops.normalize(rows, *self._value_norm, shape.heads + shape.kv_heads, shape.kv_heads)
        return super().attend(ops, rows)


class KeysAsValuesAttention(NormedValueAttention):
    """It has no v_proj. The values start as a copy of the keys, before those get their norm and RoPE."""

    def projections(self) -> dict[str, int]:
        return {"q_proj": self.shape.query_size, "k_proj": self.shape.key_size}

    def mix(self, ops: Pass, inputs: Rows) -> Rows:
        queries = (0, self.shape.query_size)
        keys = (self.shape.query_size, self.shape.key_size)
        projected = ops.linear(inputs, *self.qkv)
        return self.attend(ops, ops.columns(projected, (queries, keys, keys)))
