"""A mixture of experts: a router chooses a few gated feed-forward layers for each token, and weights them."""

from dataclasses import dataclass

from lorakit.backends.protocol import Activation, ExpertsStyle, Pass, Rows
from lorakit.models.experts import ExpertNames, ExpertsShape, pack_experts, pack_router
from lorakit.models.layers.block import ResidualStream
from lorakit.models.packing import Packed, Packer


@dataclass(frozen=True)
class SharedExpert:
    """A feed-forward layer that every token takes, beside those that are chosen for it."""

    gate_up: Packed
    activation: Activation
    down: Packed
    gate: Packed | None = None  # with one output, whose sigmoid weights this expert

    def forward(self, ops: Pass, rows: Rows) -> tuple[Rows, Rows | None]:
        """Its output, and its gate's."""
        inner = ops.gated_activation(ops.linear(rows, *self.gate_up), self.activation)
        output = ops.linear(inner, *self.down)
        return output, ops.linear(rows, *self.gate) if self.gate else None


class Mixture:
    def __init__(
        self,
        packer: Packer,
        names: ExpertNames,
        shape: ExpertsShape,
        style: ExpertsStyle,
        *,
        norm: Packed,
        shared: SharedExpert | None = None,
    ) -> None:
        self._norm = norm
        self._router = pack_router(packer, names, shape)
        self._experts = pack_experts(packer, names, shape, style)
        self._shared = shared

    def forward(self, stream: ResidualStream) -> None:
        ops = stream.ops
        rows = stream.normalized(self._norm)
        shared, shared_gate = self._shared.forward(ops, rows) if self._shared else (None, None)
        logits = ops.linear(rows, *self._router)
        stream.layer_output = ops.experts(rows, logits, *self._experts, shared, shared_gate)
