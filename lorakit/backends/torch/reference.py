"""The backend in plain torch. It runs on any device, and is the oracle for the compiled kernels."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lorakit.backends import devices
from lorakit.backends.devices import LOWER_THE_SIZES
from lorakit.backends.indexing import first_seen, slots_of, span_rows
from lorakit.backends.protocol import AttentionStyle, CacheLayout, CacheShape, CacheSizes, Floats, Network, Update
from lorakit.backends.torch.attention import masked_attention, visible_tokens
from lorakit.backends.torch.backend import TorchBackend
from lorakit.backends.torch.batched import BatchedPass
from lorakit.backends.torch.cache import TorchCache
from lorakit.backends.torch.matrices import AnyMatrix
from lorakit.backends.torch.operations import TorchPass, TorchRows, adapted_linear
from lorakit.backends.torch.recurrence import TokenScanner
from lorakit.backends.torch.updates import ReferenceAdapter
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch
from lorakit.base.errors import OptionError


class ReferencePass(TorchPass):
    """The plainest way: one adapter at a time, and one span at a time."""

    def __init__(self, batch: Batch, cache: TorchCache) -> None:
        super().__init__(batch, cache)
        self._slots: dict[int, list[torch.Tensor]] = {}  # by window

    def linear(self, rows: TorchRows, matrix: AnyMatrix, site: int) -> TorchRows:
        return rows.with_values(adapted_linear(rows.values, matrix, rows.terms, site))

    def make_scanner(self) -> TokenScanner:
        return TokenScanner(self._spans)

    def _store(self, keys: torch.Tensor, values: torch.Tensor, layer: int, window: int) -> None:
        cached_keys, cached_values = self._cache.slots(window)[layer]
        for (rows, span), slots in zip(span_rows(self._spans), self._span_slots(window), strict=True):
            new_slots = slots[-span.rows :]
            cached_keys[new_slots] = keys[rows].to(cached_keys.dtype)
            cached_values[new_slots] = values[rows].to(cached_values.dtype)

    def _mix(
        self, queries: torch.Tensor, layer: int, style: AttentionStyle, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        cached_keys, cached_values = self._cache.slots(style.window)[layer]
        dtype = cached_keys.dtype
        outputs = []
        for (rows, span), slots in zip(span_rows(self._spans), self._span_slots(style.window), strict=True):
            seen = torch.arange(len(slots), device=self._device) + first_seen(span, style.window)
            distances = self.positions[rows, None] - seen
            mixed = masked_attention(
                _heads_first(queries[rows].to(dtype)),
                _heads_first(cached_keys[slots]),
                _heads_first(cached_values[slots]),
                visible_tokens(distances, self._lookahead[rows], style),
                style,
                None if sinks is None else sinks[:, None, None],
            )
            outputs.append(mixed[0].transpose(0, 1))
        return torch.cat(outputs)

    def _span_slots(self, window: int) -> list[torch.Tensor]:
        if window not in self._slots:
            self._slots[window] = [send(slots_of(span, window), self._device) for span in self._spans]
        return self._slots[window]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    """From [tokens, heads, head size] to [1, heads, tokens, head size]."""
    return tensor.transpose(0, 1)[None]


class ReferenceBackend(TorchBackend):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, devices.profile_of(device))

    def token_bytes(self, shape: CacheShape) -> int:
        return shape.token_bytes(self.dtype)

    def allocate_cache(self, layout: CacheLayout, sizes: CacheSizes) -> TorchCache:
        with self.allocating("the KV cache", LOWER_THE_SIZES, OptionError):
            return TorchCache.allocate(layout, sizes, self.dtype, self.device)

    def begin(self, batch: Batch, cache: TorchCache) -> TorchPass:
        if self.profile.batches_operations:
            return BatchedPass(batch, cache)
        return ReferencePass(batch, cache)

    def start(self, network: Network, sizes: CacheSizes, max_rows: int) -> "ReferenceExecutor":
        return ReferenceExecutor(self, network, self.allocate_cache(network.cache_layout, sizes))

    def _place_adapter(self, updates: Mapping[int, Update]) -> ReferenceAdapter:
        return ReferenceAdapter(updates, self.device, self.dtype)


@dataclass(frozen=True)
class ReferenceExecutor:
    backend: ReferenceBackend
    network: Network
    cache: TorchCache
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
