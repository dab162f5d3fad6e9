"""The backend in plain torch. It runs on any device, and is the oracle for the compiled kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from lorakit.backends import devices
from lorakit.backends.devices import LOWER_THE_SIZES
from lorakit.backends.indexing import slots_of, span_rows
from lorakit.backends.protocol import AttentionStyle, CacheShape, Floats, Network, Update
from lorakit.backends.torch.attention import masked_attention, visible_tokens
from lorakit.backends.torch.backend import TorchBackend
from lorakit.backends.torch.batched import BatchedPass
from lorakit.backends.torch.matrices import AnyMatrix
from lorakit.backends.torch.operations import TorchPass, TorchRows, adapted_linear
from lorakit.backends.torch.updates import ReferenceAdapter
from lorakit.backends.transfer import send
from lorakit.base.batch import BLOCK_TOKENS, Batch
from lorakit.base.errors import OptionError


class ReferenceCache:
    # Made under a caller's inference mode, the tensor could never be written outside it.
    @torch.inference_mode(False)
    def __init__(self, shape: CacheShape, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        size = (shape.layers, 2, blocks * BLOCK_TOKENS, shape.heads, shape.head_size)
        self.slots = torch.empty(size, dtype=dtype, device=device)

    @torch.inference_mode(False)
    def discard(self) -> None:
        # On a CPU a new tensor is not resident until written. A GPU would have to hold both.
        if self.slots.is_cpu:
            self.slots = torch.empty_like(self.slots)


class ReferencePass(TorchPass):
    """The plainest way: one adapter at a time, and one span at a time."""

    def linear(self, rows: TorchRows, matrix: AnyMatrix, site: int) -> TorchRows:
        return rows.with_values(adapted_linear(rows.values, matrix, rows.terms, site))

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        layer: int,
        style: AttentionStyle,
    ) -> torch.Tensor:
        cached_keys, cached_values = self._cache[layer]
        dtype = self._cache.dtype
        outputs = []
        for (rows, span), slots in zip(span_rows(self._spans), self._span_slots, strict=True):
            new_slots = slots[span.first_position :]
            cached_keys[new_slots] = keys[rows].to(dtype)
            cached_values[new_slots] = values[rows].to(dtype)
            distances = self.positions[rows, None] - torch.arange(len(slots), device=self._device)
            mixed = masked_attention(
                _heads_first(queries[rows].to(dtype)),
                _heads_first(cached_keys[slots]),
                _heads_first(cached_values[slots]),
                visible_tokens(distances, style),
                style,
            )
            outputs.append(mixed[0].transpose(0, 1))
        return torch.cat(outputs)

    @cached_property
    def _span_slots(self) -> list[torch.Tensor]:
        return [send(slots_of(span), self._device) for span in self._spans]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    """From [tokens, heads, head size] to [1, heads, tokens, head size]."""
    return tensor.transpose(0, 1)[None]


class ReferenceBackend(TorchBackend):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, devices.profile_of(device))

    def token_bytes(self, shape: CacheShape) -> int:
        return shape.token_bytes(self.dtype)

    def allocate_cache(self, shape: CacheShape, blocks: int) -> ReferenceCache:
        with self.allocating("the KV cache", LOWER_THE_SIZES, OptionError):
            return ReferenceCache(shape, blocks, self.dtype, self.device)

    def begin(self, batch: Batch, cache: ReferenceCache) -> TorchPass:
        if self.profile.batches_operations:
            return BatchedPass(batch, cache.slots)
        return ReferencePass(batch, cache.slots)

    def start(self, network: Network, blocks: int, max_rows: int) -> "ReferenceExecutor":
        return ReferenceExecutor(self, network, self.allocate_cache(network.cache_shape, blocks))

    def _place_adapter(self, updates: Mapping[int, Update]) -> ReferenceAdapter:
        return ReferenceAdapter(updates, self.device, self.dtype)


@dataclass(frozen=True)
class ReferenceExecutor:
    backend: ReferenceBackend
    network: Network
    cache: ReferenceCache
    wants_prefixes_together = False

    def forward(self, batch: Batch) -> torch.Tensor:
        with self.backend.computing(f"a step of {len(batch.token_ids)} tokens"):
            logits: TorchRows = self.network.logits(self.backend.begin(batch, self.cache), batch)
        return logits.values

    def forward_with_hidden(self, batch: Batch) -> tuple[torch.Tensor, Floats]:
        with self.backend.computing(f"a step of {len(batch.token_ids)} tokens"):
            ops = self.backend.begin(batch, self.cache)
            logits, hidden = self.network.logits_and_hidden(ops, batch)
            return logits.values, ops.read(hidden)
