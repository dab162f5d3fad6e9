"""Self-attention whose result is scaled by a sigmoid gate, before its output projection."""

from typing import Any

from lorakit.backends.protocol import AttentionStyle, Pass, Rows
from lorakit.models.layers.attention import AttentionShape, SelfAttention
from lorakit.models.packing import Packer


class QueryGatedAttention(SelfAttention):
    """q_proj gives each head's query, and after it a gate for each element of that head's result."""

    def __init__(
        self, packer: Packer, module: str, shape: AttentionShape, style: AttentionStyle, **options: Any
    ) -> None:
        super().__init__(packer, module, shape, style, **options)
        size = shape.head_size
        queries = [(2 * head * size, size) for head in range(shape.heads)]
        keys_and_values = (2 * shape.query_size, 2 * shape.key_size)
        self._head_columns = (*queries, keys_and_values)
        self._gate_columns = tuple((first + size, size) for first, _ in queries)
        self._sigmoid = packer.activation("sigmoid")

    def projections(self) -> dict[str, int]:
        return super().projections() | {"q_proj": 2 * self.shape.query_size}

    def mix(self, ops: Pass, inputs: Rows) -> Rows:
        projected = ops.linear(inputs, *self.qkv)
        rows = self.attend(ops, ops.columns(projected, self._head_columns))
        ops.gate(rows, ops.columns(projected, self._gate_columns), self._sigmoid)
        return rows


class HeadGatedAttention(SelfAttention):
    """g_proj gives one gate for each head. Published files call it gate_proj."""

    def __init__(
        self, packer: Packer, module: str, shape: AttentionShape, style: AttentionStyle, **options: Any
    ) -> None:
        super().__init__(packer, module, shape, style, **options)
        name = f"{module}.g_proj"
        stored_name = name if packer.checkpoint.has_matrix(name) else f"{module}.gate_proj"
        self._gates = packer.stack({name: packer.stored_module(stored_name, shape.heads, shape.hidden_size)}, {})
        self._sigmoid = packer.activation("sigmoid")

    def mix(self, ops: Pass, inputs: Rows) -> Rows:
        rows = super().mix(ops, inputs)
        ops.gate(rows, ops.linear(inputs, *self._gates), self._sigmoid)
        return rows
