"""The one decoder: a spec and a checkpoint, packed for a backend."""

from dataclasses import dataclass

from lorakit.backends.protocol import Attention, Backend, Cache, Floats, Pass, Rows
from lorakit.base.batch import Batch
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.cross_layer import CrossLayer
from lorakit.models.packing import Packer, Placed
from lorakit.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Layer:
    style: Attention
    cache_layer: int
    attention_norm: Placed
    query_key_value: Placed
    head_norms: tuple[Placed, Placed] | None
    attention_output: Placed
    mlp_norm: Placed
    gate_up: Placed
    down: Placed
    output_norms: tuple[Placed, Placed] | None


class Decoder:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, backend: Backend) -> None:
        self.backend = backend
        self.cache_shape = spec.cache_shape
        self.spec = spec
        packer = Packer(spec, checkpoint, backend)
        # The largest tensors go first, while there is room for them beside their packed copies.
        self._embedding, self._head = packer.embedding_and_head()
        styles = {style: backend.pack_attention(style) for style in spec.attention}
        self._layers = [
            CrossLayer(spec, packer, index)
            if index in spec.cross_layers
            else _pack_layer(spec, packer, index, styles[style])
            for index, style in enumerate(spec.attention)
        ]
        self._final_norm = packer.norm("model.norm", spec.hidden_size)
        self._activation = backend.pack_activation(spec.activation)
        self.modules = packer.modules()
        self.weight_bytes = packer.bytes

    def forward(self, batch: Batch, cache: Cache) -> Floats:
        """Write every row's keys and values to the cache, and give logits [logit rows, vocabulary]."""
        ops = self.backend.begin(batch, cache)
        return ops.read(self.logits(ops, batch))

    def logits(self, ops: Pass, batch: Batch) -> Rows:
        """The same, left on the device. A CUDA graph is a capture of this."""
        spec = self.spec
        hidden, update = ops.embed(self._embedding.weights, batch.token_ids, self._embedding.site), None
        ops.rescale(hidden, spec.embedding_scale, 0.0)
        for first_row, values in batch.image_rows:
            ops.overwrite(hidden, first_row, values)
        for layer in self._layers:
            if isinstance(layer, CrossLayer):
                update = layer.forward(ops, batch, hidden, update, self._activation)
                continue
            rows = ops.add_norm(hidden, update, spec.residual_scale, *layer.attention_norm)
            rows = self._attend(ops, rows, layer)
            if layer is self._layers[-1]:  # nothing reads the other rows now that their keys and values are stored
                hidden, rows = ops.select(hidden, batch.logit_rows), ops.select(rows, batch.logit_rows)
            update = self._attention_output(ops, rows, layer)
            rows = ops.add_norm(hidden, update, spec.residual_scale, *layer.mlp_norm)
            update = self._mlp(ops, rows, layer)
        rows = ops.add_norm(hidden, update, spec.residual_scale, *self._final_norm)
        if isinstance(self._layers[-1], CrossLayer):
            rows = ops.select(rows, batch.logit_rows)
        logits = ops.linear(rows, *self._head)
        ops.rescale(logits, spec.logit_scale, spec.logit_cap)
        return logits

    def _attend(self, ops: Pass, rows: Rows, layer: Layer) -> Rows:
        rows = ops.linear(rows, *layer.query_key_value)
        if layer.head_norms:
            ops.normalize(rows, *layer.head_norms[0], 0, self.spec.heads)
            ops.normalize(rows, *layer.head_norms[1], self.spec.heads, self.spec.kv_heads)
        return ops.attention(rows, layer.cache_layer, layer.style)

    def _attention_output(self, ops: Pass, rows: Rows, layer: Layer) -> Rows:
        rows = ops.linear(rows, *layer.attention_output)
        if layer.output_norms:
            ops.normalize(rows, *layer.output_norms[0], 0, 1)
        return rows

    def _mlp(self, ops: Pass, rows: Rows, layer: Layer) -> Rows:
        rows = ops.linear(ops.gated_activation(ops.linear(rows, *layer.gate_up), self._activation), *layer.down)
        if layer.output_norms:
            ops.normalize(rows, *layer.output_norms[1], 0, 1)
        return rows


def _pack_layer(spec: ModelSpec, packer: Packer, index: int, style: Attention) -> Layer:
    layer, hidden = f"model.layers.{index}", spec.hidden_size
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"

    def norms(size: int, first: str, second: str) -> tuple[Placed, Placed]:
        return packer.norm(f"{layer}.{first}", size), packer.norm(f"{layer}.{second}", size)

    # Where attention's output has a norm, that one has the name which otherwise means the MLP's.
    before_mlp = "pre_feedforward_layernorm" if spec.output_norms else "post_attention_layernorm"
    after = "post_attention_layernorm", "post_feedforward_layernorm"
    attention_norm, mlp_norm = norms(hidden, "input_layernorm", before_mlp)
    return Layer(
        style=style,
        cache_layer=index - sum(crossing < index for crossing in spec.cross_layers),
        attention_norm=attention_norm,
        query_key_value=packer.linear(attention, spec.attention_inputs, hidden, spec.input_bias),
        head_norms=norms(spec.head_size, "self_attn.q_norm", "self_attn.k_norm") if spec.head_norms else None,
        attention_output=packer.linear(attention, {"o_proj": hidden}, spec.heads * spec.head_size, spec.output_bias),
        mlp_norm=mlp_norm,
        gate_up=packer.linear(mlp, spec.mlp_inputs, hidden, spec.mlp_bias),
        down=packer.linear(mlp, {"down_proj": hidden}, spec.mlp_size, spec.mlp_bias),
        output_norms=norms(hidden, *after) if spec.output_norms else None,
    )
