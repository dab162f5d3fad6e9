"""The arithmetic of a mixture of experts in plain torch, around its products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from lorakit.backends.protocol import ExpertsStyle
from lorakit.backends.torch.matrices import AnyMatrix

# As in LFM2, the one family whose scores are sigmoids.
_SIGMOID_SUM_EPSILON = 1e-6


@dataclass(frozen=True)
class TorchExperts:
    matrices: Sequence[tuple[AnyMatrix, AnyMatrix]]  # each expert's gate and up, and its down
    style: ExpertsStyle  # with its vectors on the device
    activation: Callable[[torch.Tensor], torch.Tensor]

    def activate(self, gates_and_ups: torch.Tensor) -> torch.Tensor:
        style = self.style
        if style.is_interleaved:
            gate = gates_and_ups[:, 0::2]
            up = gates_and_ups[:, 1::2]
        else:
            gate, up = gates_and_ups.chunk(2, dim=1)
        if style.clamp is None:
            return self.activation(gate) * up
        limit, alpha = style.clamp
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def place_style(style: ExpertsStyle, device: torch.device) -> ExpertsStyle:
    def place(vector: torch.Tensor | None) -> torch.Tensor | None:
        return None if vector is None else vector.to(device, torch.float32)

    return replace(style, choice_bias=place(style.choice_bias), scales=place(style.scales))


def route(logits: torch.Tensor, style: ExpertsStyle) -> tuple[torch.Tensor, torch.Tensor]:
    """From float32 [rows, experts] to each row's experts and their weights, both [rows, active]."""
    is_softmax = style.scoring == "softmax"
    scores = logits.softmax(-1) if is_softmax else logits.sigmoid()
    # Scores have the order of their logits, but may round to the same number.
    merits = logits if style.choice_bias is None else scores + style.choice_bias
    chosen = merits.sort(dim=-1, descending=True, stable=True).indices[:, : style.active]
    weights = scores.gather(1, chosen)
    if style.normalizes:
        weights = weights / (weights.sum(-1, keepdim=True) + (0 if is_softmax else _SIGMOID_SUM_EPSILON))
    if style.scales is not None:
        weights = weights * style.scales[chosen]
    return chosen, weights


def add_shared(mixed: torch.Tensor, shared: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
    return mixed + (shared if gate is None else gate.sigmoid() * shared)
