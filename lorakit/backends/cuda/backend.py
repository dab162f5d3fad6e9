"""The CUDA backend.

Its weights are plain tensors, so the reference pass can check it on the same ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from lorakit.backends.cuda.adapter import CudaAdapter
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.expert_kernels import ExpertMatrices
from lorakit.backends.cuda.experts import CudaExperts
from lorakit.backends.cuda.gpu import Gpu
from lorakit.backends.cuda.graphs import Graphs
from lorakit.backends.cuda.inputs import InputBuffers
from lorakit.backends.cuda.narrow_parts import join_alike
from lorakit.backends.cuda.operations import CudaPass
from lorakit.backends.cuda.pages import padded_head_size
from lorakit.backends.cuda.start_up import failure_of
from lorakit.backends.cuda.warm_up import warm_up
from lorakit.backends.devices import GPU, LOWER_THE_SIZES
from lorakit.backends.narrow import Weights
from lorakit.backends.protocol import CacheLayout, CacheShape, CacheSizes, ExpertsStyle, Floats, Network, Update
from lorakit.backends.torch.backend import TorchBackend
from lorakit.backends.torch.matrices import AnyMatrix, NarrowMatrix
from lorakit.base.batch import Batch
from lorakit.base.errors import OptionError


class CudaBackend(TorchBackend):
    name = "cuda"

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        super().__init__(gpu.device, dtype, GPU)
        self._gpu = gpu

    def pack_narrow(self, parts: Sequence[Weights], bias: torch.Tensor | None = None) -> NarrowMatrix:
        return super().pack_narrow(join_alike(parts), bias)

    def pack_experts(self, matrices: Sequence[tuple[AnyMatrix, AnyMatrix]], style: ExpertsStyle) -> CudaExperts:
        plain = super().pack_experts(matrices, style)
        gate_ups, downs = (ExpertMatrices(each, self.device) for each in zip(*matrices, strict=True))
        return CudaExperts(plain.matrices, plain.style, plain.activation, gate_ups, downs)

    def token_bytes(self, shape: CacheShape) -> int:
        padded = replace(shape, head_size=padded_head_size(shape.head_size))
        return padded.token_bytes(self.dtype)

    def allocate_cache(self, layout: CacheLayout, sizes: CacheSizes) -> CudaCache:
        with self.allocating("the KV cache", LOWER_THE_SIZES, OptionError):
            return CudaCache(layout, sizes, self.dtype, self._gpu)

    def begin(self, batch: Batch, cache: CudaCache) -> CudaPass:
        """A pass on its own.

        An engine's steps go through `Graphs`, which keeps FlashInfer's wrappers.
        """
        return CudaPass(InputBuffers(cache).load(batch))

    def start(self, network: Network, sizes: CacheSizes, max_rows: int) -> "CudaExecutor":
        """Builds the kernels, captures the graphs and checks both."""
        try:
            cache = self.allocate_cache(network.cache_layout, sizes)
            with self.computing("the graphs", OptionError):
                graphs = warm_up(self, network.logits, cache, max_rows)
                return CudaExecutor(self, network, graphs, cache)
        except Exception as error:  # whatever FlashInfer, nvcc or Triton raises
            if self._gpu.is_usable():
                raise failure_of(error) from error
            cure = ". Restart Python, and use backend='reference'."
            raise OptionError("The GPU is unusable, since ", *failure_of(error).args, cure) from error

    def _place_adapter(self, updates: Mapping[int, Update]) -> CudaAdapter:
        return CudaAdapter(updates, self.dtype, self._gpu.upload)


@dataclass(frozen=True)
class CudaExecutor:
    backend: CudaBackend
    network: Network
    graphs: Graphs
    cache: CudaCache
    wants_prefixes_together = True  # cascade attention shares a prefix only between neighbours

    def forward(self, batch: Batch) -> torch.Tensor:
        with self.backend.computing(f"a step of {len(batch.token_ids)} tokens"), torch.inference_mode():
            return self.graphs.run(batch, self.graphs.choose(batch))

    def forward_with_hidden(self, batch: Batch) -> tuple[torch.Tensor, Floats]:
        """Without a graph, since those keep only the logits."""
        with self.backend.computing(f"a step of {len(batch.token_ids)} tokens"), torch.inference_mode():
            variant = self.graphs.choose(batch)._replace(bucket=None)
            ops = CudaPass(self.graphs.load(batch, variant))
            logits, hidden = self.network.logits_and_hidden(ops, batch)
            return logits.values, ops.read(hidden)
