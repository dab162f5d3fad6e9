"""What the backends that keep their weights in torch tensors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from lorakit.backends import devices
from lorakit.backends.devices import LOWER_THE_SIZES, DeviceProfile
from lorakit.backends.narrow import NarrowWeights, Weights
from lorakit.backends.protocol import ActivationName, AttentionStyle, CacheShape, ExpertsStyle, PackedAdapter, Update
from lorakit.backends.recurrence import Recurrence
from lorakit.backends.sampling import on_device, on_host
from lorakit.backends.sampling.plan import Sampled, SamplingPlan
from lorakit.backends.torch.experts import TorchExperts, place_style
from lorakit.backends.torch.matrices import AnyMatrix, NarrowMatrix, TorchMatrix
from lorakit.backends.torch.operations import TorchActivation, TorchNorm, adapted_linear
from lorakit.base.batch import Terms
from lorakit.base.errors import AdapterError, ModelError


class TorchBackend(ABC):
    """Places weights on a device, and samples there.

    A subclass brings the cache and the forward pass.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, profile: DeviceProfile) -> None:
        self.device = device
        self.dtype = dtype
        self.profile = profile

    def free_memory(self) -> int:
        return devices.free_memory(self.device, self.profile)

    def pack_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> TorchMatrix:
        cure = "Close other engines and models on it, or use a 16-bit dtype, a smaller model or device='cpu'."
        with self.allocating("the model's weights", cure, ModelError):
            weight = self._place(parts[0] if len(parts) == 1 else torch.cat(list(parts)))
            return TorchMatrix(weight, None if bias is None else self._place(bias))

    def pack_narrow(self, parts: Sequence[Weights], bias: torch.Tensor | None = None) -> NarrowMatrix:
        cure = "Close other engines and models on it, or use a smaller model or device='cpu'."
        with self.allocating("the model's weights", cure, ModelError):
            placed = tuple(self._place_part(part) for part in parts)
            return NarrowMatrix(placed, None if bias is None else self._place(bias), self.dtype)

    def unpack_matrix(self, matrix: AnyMatrix, first: int, count: int) -> torch.Tensor:
        return matrix.rows(first, count).to("cpu", torch.float32, copy=True)

    def pack_norm(self, weight: torch.Tensor, epsilon: float) -> TorchNorm:
        return TorchNorm(weight.to(self.device, torch.float32), epsilon)

    def pack_attention(self, style: AttentionStyle) -> AttentionStyle:
        return replace(
            style,
            frequencies=style.frequencies.to(self.device),
            long_frequencies=style.long_frequencies.to(self.device),
        )

    def pack_activation(self, name: ActivationName) -> TorchActivation:
        if name == "sigmoid":
            return torch.sigmoid
        if name == "silu":
            return functional.silu
        return partial(functional.gelu, approximate="tanh")

    def pack_recurrence(self, recurrence: Recurrence) -> Recurrence:
        return recurrence.to(self.device)

    def pack_experts(self, matrices: Sequence[tuple[AnyMatrix, AnyMatrix]], style: ExpertsStyle) -> Any:
        return TorchExperts(matrices, place_style(style, self.device), self.pack_activation(style.activation))

    def pack_sinks(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.to(self.device, torch.float32)

    def pack_adapter(self, updates: Mapping[int, Update]) -> Any:
        cure = "Unload others, or lower adapter_memory or kv_cache_tokens."
        with self.allocating("the adapter", cure, AdapterError):
            return self._place_adapter(updates)

    def project(self, inputs: torch.Tensor, matrix: AnyMatrix, terms: Terms, site: int) -> torch.Tensor:
        return adapted_linear(inputs, matrix, [terms] * len(inputs), site)

    def vectors_at(self, adapter: Any, site: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        update = adapter.updates.get(site) or Update()
        _, shift = update.gain_and_shift or (None, None)
        return update.norm, shift

    def pack_image_memory(
        self,
        shape: CacheShape,
        tokens: int,
        layers: Iterable[torch.Tensor],
    ) -> list[torch.Tensor]:
        """For each layer, [keys and values, heads, tokens, head size]."""
        packed = []
        for layer in layers:
            by_head = layer.view(tokens, 2, shape.heads, shape.head_size).permute(1, 2, 0, 3)
            packed.append(self._place(by_head).contiguous())
        return packed

    def sample(self, logits: torch.Tensor, plan: SamplingPlan) -> list[Sampled]:
        if not self.profile.has_own_memory:
            return on_host.sample(logits.float().cpu().numpy(), plan)
        with self.computing(f"sampling {len(logits)} rows"):
            results = on_device.sample(logits, plan)
        if len(logits) == 0 and logits.is_cuda:
            # Nothing was read back, and the next step may be on another stream.
            torch.cuda.current_stream(self.device).synchronize()
        return results

    def allocating(
        self,
        purpose: str,
        cure: str,
        error_type: Callable[[str], Exception],
    ) -> AbstractContextManager[None]:
        return devices.explain_out_of_memory(self.device, self.profile, purpose, cure, error_type)

    @contextmanager
    def computing(
        self,
        purpose: str,
        error_type: Callable[[str], Exception] = MemoryError,
    ) -> Iterator[None]:
        # A training loop may call from under autocast, which would change our number types.
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with self.allocating(purpose, LOWER_THE_SIZES, error_type), no_autocast:
            yield

    @abstractmethod
    def _place_adapter(self, updates: Mapping[int, Update]) -> PackedAdapter: ...

    def _place_part(self, part: Weights) -> Weights:
        if isinstance(part, NarrowWeights):
            return part.to(self.device)
        return self._place(part)

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)
