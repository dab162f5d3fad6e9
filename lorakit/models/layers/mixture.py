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


class RoutedExperts:
    """A router and its experts."""

    def __init__(self, packer: Packer, names: ExpertNames, shape: ExpertsShape, style: ExpertsStyle) -> None:
        if style.active not in range(1, shape.experts + 1):  # a config may have None
            problem = f"gives each token {style.active} of its {shape.experts} experts"
            raise packer.checkpoint.error(f"has a config.json that {problem}.")
        self._router = pack_router(packer, names, shape)
        bytes_before = packer.weight_bytes
        self._experts = pack_experts(packer, names, shape, style)
        packer.expert_bytes += packer.weight_bytes - bytes_before
        packer.active_share = style.active / shape.experts

    def mix(self, ops: Pass, rows: Rows, router_rows: Rows, shared: SharedExpert | None = None) -> Rows:
        shared_rows, shared_gate = shared.forward(ops, rows) if shared else (None, None)
        logits = ops.linear(router_rows, *self._router)
        return ops.experts(rows, logits, *self._experts, shared_rows, shared_gate)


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
        self._experts = RoutedExperts(packer, names, shape, style)
        self._shared = shared

    def forward(self, stream: ResidualStream) -> None:
        rows = stream.normalized(self._norm)
        stream.layer_output = self._experts.mix(stream.ops, rows, rows, self._shared)
