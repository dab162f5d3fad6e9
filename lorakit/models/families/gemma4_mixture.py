"""Gemma 4's feed-forward layer with experts: a dense layer and a mixture side by side, each between its own norms."""

from dataclasses import replace
from typing import Any

import torch

from lorakit.backends.protocol import ActivationName, ExpertsStyle
from lorakit.models.experts import ExpertNames, ExpertsShape
from lorakit.models.layers.block import NO_CAP, FeedForward, ResidualStream
from lorakit.models.layers.mixture import RoutedExperts
from lorakit.models.packing import Packed, Packer


class Gemma4Mixture:
    def __init__(
        self,
        packer: Packer,
        layer: str,
        config: Any,
        activation: ActivationName,
        dense: FeedForward,
        *,
        sum_norm: Packed,
    ) -> None:
        size = config.hidden_size
        epsilon = config.rms_norm_eps
        router = f"{layer}.router"
        scales = packer.checkpoint.read(f"{router}.per_expert_scale", config.num_experts)
        self._experts = RoutedExperts(
            packer,
            ExpertNames(f"{router}.proj", f"{layer}.experts", router_is_linear=True),
            ExpertsShape(config.num_experts, size, config.moe_intermediate_size),
            ExpertsStyle(config.top_k_experts, activation, scales=scales),
        )
        _declare_scales(packer, layer, scales)
        self._router_norm = packer.norm(f"{router}.scale", size, epsilon, key=f"{router}.scale")
        self._router_scale = size**-0.5
        self._norm = packer.norm(f"{layer}.pre_feedforward_layernorm_2", size, epsilon)
        self._output_norm = packer.norm(f"{layer}.post_feedforward_layernorm_2", size, epsilon)
        self._dense = dense
        self._sum_norm = sum_norm

    def forward(self, stream: ResidualStream) -> None:
        ops = stream.ops
        stream.summed()  # once, for the three norms that read it
        router_rows = stream.normalized(self._router_norm)
        ops.rescale(router_rows, self._router_scale, NO_CAP)
        mixed = self._experts.mix(ops, stream.normalized(self._norm), router_rows)
        ops.normalize(mixed, *self._output_norm, 0, 1)
        self._dense.forward(stream)
        ops.add(stream.layer_output, mixed, 1.0)
        ops.normalize(stream.layer_output, *self._sum_norm, 0, 1)


def _declare_scales(packer: Packer, layer: str, scales: torch.Tensor) -> None:
    """So that an adapter may save the whole router."""
    name = f"{layer}.router.per_expert_scale"
    packer.vector_site(name, scales, None)
    downs = tuple(packer.targets[f"{layer}.experts.{expert}.down_proj"] for expert in range(len(scales)))
    packer.targets[name] = replace(packer.targets[name], scaled=downs)
