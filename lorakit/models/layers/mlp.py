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


@dataclass(frozen=True)
class MlpNames:
    gate_and_up: tuple[str, ...]  # two modules, or one that has both
    down: str


SEPARATE = MlpNames(("gate_proj", "up_proj"), "down_proj")
FUSED = MlpNames(("gate_up_proj",), "down_proj")


class GatedMlp:
    def __init__(
        self,
        packer: Packer,
        module: str,
        shape: MlpShape,
        *,
        norm: Packed,
        output_norm: Packed | None = None,
        bias: bool = False,
        names: MlpNames = SEPARATE,
    ) -> None:
        inner = shape.intermediate_size
        projections = {f"{module}.{name}": 2 * inner // len(names.gate_and_up) for name in names.gate_and_up}
        self._norm = norm
        self._gate_up = packer.linear(projections, shape.hidden_size, bias)
        self._activation = packer.activation(shape.activation)
        self._down = packer.linear({f"{module}.{names.down}": shape.hidden_size}, inner, bias)
        self._output_norm = output_norm

    def forward(self, stream: ResidualStream) -> None:
        ops = stream.ops
        rows = ops.linear(stream.normalized(self._norm), *self._gate_up)
        rows = ops.gated_activation(rows, self._activation)
        stream.layer_output = ops.linear(rows, *self._down)
        if self._output_norm:
            ops.normalize(stream.layer_output, *self._output_norm, 0, 1)
