"""Mllama's layers that attend to a request's images instead of its past."""

from lorakit.backends.protocol import Activation, Pass, Rows
from lorakit.base.batch import Batch
from lorakit.models.packing import Packer
from lorakit.models.spec import ModelSpec


class CrossLayer:
    """Its keys and values are made once for a request, by the vision half of the model."""

    def __init__(self, spec: ModelSpec, packer: Packer, index: int) -> None:
        layer, hidden, queries = f"model.layers.{index}", spec.hidden_size, spec.heads * spec.head_size
        self._spec = spec
        self._memory_layer = spec.cross_layers.index(index)
        self._attention_norm = packer.norm(f"{layer}.input_layernorm", hidden)
        self._query = packer.linear(f"{layer}.cross_attn", {"q_proj": queries}, hidden, False)
        self._query_norm = packer.norm(f"{layer}.cross_attn.q_norm", spec.head_size)
        self._output = packer.linear(f"{layer}.cross_attn", {"o_proj": hidden}, queries, False)
        self._attention_gate = packer.gate(f"{layer}.cross_attn_attn_gate")
        self._mlp_norm = packer.norm(f"{layer}.post_attention_layernorm", hidden)
        self._gate_up = packer.linear(f"{layer}.mlp", spec.mlp_inputs, hidden, False)
        self._down = packer.linear(f"{layer}.mlp", {"down_proj": hidden}, spec.mlp_size, False)
        self._mlp_gate = packer.gate(f"{layer}.cross_attn_mlp_gate")

    def forward(
        self, ops: Pass, batch: Batch, hidden: Rows, update: Rows | None, activation: Activation
    ) -> Rows | None:
        """Takes and gives the update that is yet to be added to `hidden`.

        As in transformers, a request without images skips the layer, and text before its first image
        attends to all of them but skips the MLP.
        """
        if not any(span.image for span in batch.spans):
            return update
        views = [span.image for span in batch.spans for _ in range(span.rows)]
        rows = ops.linear(ops.add_norm(hidden, update, 1.0, *self._attention_norm), *self._query)
        ops.normalize(rows, *self._query_norm, 0, self._spec.heads)
        update = ops.linear(ops.cross_attention(rows, self._memory_layer, self._spec.head_size**-0.5), *self._output)
        ops.scale_rows(update, [self._attention_gate if view else 0.0 for view in views])
        rows = ops.linear(ops.add_norm(hidden, update, 1.0, *self._mlp_norm), *self._gate_up)
        update = ops.linear(ops.gated_activation(rows, activation), *self._down)
        ops.scale_rows(update, [self._mlp_gate if view and not view.precedes_images else 0.0 for view in views])
        return update
