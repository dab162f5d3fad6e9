"""The gated feed-forward layer: down(activation(gate(x)) * up(x))."""

from dataclasses import dataclass

from lorakit.backends.protocol import ActivationName
from lorakit.models.layers.block import ResidualStream
from lorakit.models.packing import Packed, Packer


@dataclass(frozen=True)
class MlpShape:
    hidden_size: int
    intermediate_size: int
    activation: ActivationName


class GatedMlp:
    """If it is `fused`, the checkpoint has one gate_up_proj for gate_proj and up_proj."""

    def __init__(
        self,
        packer: Packer,
        module: str,
        shape: MlpShape,
        *,
        norm: Packed,
        output_norm: Packed | None = None,
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        inner = shape.intermediate_size
        projections = {f"{module}.gate_proj": inner, f"{module}.up_proj": inner}
        if fused:
            projections = {f"{module}.gate_up_proj": 2 * inner}
        self._norm = norm
        self._gate_up = packer.linear(projections, shape.hidden_size, bias)
        self._activation = packer.activation(shape.activation)
        self._down = packer.linear({f"{module}.down_proj": shape.hidden_size}, inner, bias)
        self._output_norm = output_norm

    def forward(self, stream: ResidualStream) -> None:
        ops = stream.ops
        rows = ops.linear(stream.normalized(self._norm), *self._gate_up)
        rows = ops.gated_activation(rows, self._activation)
        stream.layer_output = ops.linear(rows, *self._down)
        if self._output_norm:
            ops.normalize(stream.layer_output, *self._output_norm, 0, 1)
