"""Per-layer embeddings: a token brings a short vector for each block, which that block adds through a gate."""

from dataclasses import dataclass

from lorakit.backends.protocol import ActivationName, Rows
from lorakit.models.layers.block import NO_CAP, FeedForward, ResidualStream
from lorakit.models.packing import Packed, Packer


@dataclass(frozen=True)
class LayerInputShape:
    hidden_size: int
    layers: int
    size: int  # of one block's input


class LayerEmbedding:
    """Mixes a second table's row for each token with a projection of its first embedding."""

    def __init__(self, packer: Packer, shape: LayerInputShape, tokens: int, *, norm: Packed) -> None:
        width = shape.layers * shape.size
        self._shape = shape
        self._table = packer.table("model.embed_tokens_per_layer", tokens, width)
        self._projection = packer.linear({"model.per_layer_model_projection": width}, shape.hidden_size)
        self._norm = norm

    def forward(self, stream: ResidualStream) -> Rows:
        """The inputs of all blocks, side by side."""
        ops = stream.ops
        shape = self._shape
        rows = ops.linear(stream.hidden, *self._projection)
        ops.rescale(rows, shape.hidden_size**-0.5, NO_CAP)
        ops.normalize(rows, *self._norm, 0, shape.layers)
        looked_up = ops.embed(self._table.weights, stream.batch.token_ids, self._table.site)
        ops.add(rows, looked_up, shape.size**0.5)
        ops.rescale(rows, 2**-0.5, NO_CAP)
        return rows


class WithLayerInput:
    """A feed-forward layer, after which the block's own input is gated by the stream and added to it."""

    def __init__(
        self,
        feed_forward: FeedForward,
        packer: Packer,
        layer: str,
        index: int,
        shape: LayerInputShape,
        *,
        activation: ActivationName,
        output_norm: Packed,
    ) -> None:
        self._feed_forward = feed_forward
        self._columns = ((index * shape.size, shape.size),)
        self._gates = packer.linear({f"{layer}.per_layer_input_gate": shape.size}, shape.hidden_size)
        self._activation = packer.activation(activation)
        self._output = packer.linear({f"{layer}.per_layer_projection": shape.hidden_size}, shape.size)
        self._output_norm = output_norm

    def forward(self, stream: ResidualStream) -> None:
        self._feed_forward.forward(stream)
        ops = stream.ops
        gates = ops.linear(stream.summed(), *self._gates)
        rows = ops.columns(stream.layer_inputs, self._columns)
        ops.gate(rows, gates, self._activation)
        stream.layer_output = ops.linear(rows, *self._output)
        ops.normalize(stream.layer_output, *self._output_norm, 0, 1)
