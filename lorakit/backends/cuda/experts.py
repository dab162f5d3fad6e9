"""A mixture of experts on the GPU, from the router's logits to the weighted sum."""

from dataclasses import dataclass

import torch

from lorakit.backends.cuda import expert_kernels, lora_kernels, row_kernels
from lorakit.backends.cuda.expert_kernels import ExpertMatrices
from lorakit.backends.cuda.lora_kernels import LoraTables
from lorakit.backends.torch.experts import TorchExperts, route


@dataclass(frozen=True)
class CudaExperts(TorchExperts):
    """The reference pass can run them too, on the same weights."""

    gate_ups: ExpertMatrices
    downs: ExpertMatrices

    def sites(self, first_site: int) -> range:
        return range(first_site, first_site + 2 * len(self.matrices))

    def mix(
        self,
        inputs: torch.Tensor,
        logits: torch.Tensor,
        tables: LoraTables | None,
        first_site: int,
        shared: torch.Tensor | None,
        shared_gate: torch.Tensor | None,
    ) -> torch.Tensor:
        """As `Pass.experts`. Each tile of `tables` is one row."""
        style = self.style
        chosen, weights = route(logits.float(), style)
        chosen = chosen.contiguous()
        groups = expert_kernels.group(chosen, len(self.matrices))
        site_offsets = 2 * chosen if tables else None

        def project(rows: torch.Tensor, matrices: ExpertMatrices, site: int) -> torch.Tensor:
            outputs = expert_kernels.multiply(rows, matrices, groups)
            if tables:
                lora_kernels.add_lora(rows, outputs, tables, site, site_offsets)
            return outputs

        gates_and_ups = project(inputs, self.gate_ups, first_site)
        is_silu = style.activation == "silu"
        inner = row_kernels.gated_activation(gates_and_ups, is_silu, style.is_interleaved, style.clamp)
        results = project(inner, self.downs, first_site + 1)
        return expert_kernels.mix(results, weights.contiguous(), shared, shared_gate)
