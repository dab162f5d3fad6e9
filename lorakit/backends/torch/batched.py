"""The reference pass for a device on which starting an operation costs more than padding it.

Spans of about the same size attend in one operation, and pairs of the same shape multiply in one.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from lorakit.backends.gpu_memory import advice
from lorakit.backends.protocol import AttentionStyle, LoraPair, PackedAdapter, Update
from lorakit.backends.torch.reference import (
    ReferenceBackend,
    ReferenceMatrix,
    ReferencePass,
    ReferenceRows,
    mix,
    slots_of,
)
from lorakit.backends.torch.updates import updates_at
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch, BatchSpan
from lorakit.base.errors import AdapterError, ModelError

# Keys and values are copied out of the cache for each span, shared prefix or not. This bounds the copy.
_MOST_GATHERED_TOKENS = 2**17

_Run = tuple[int, int, float]  # a first row, a count of rows, and the factor of their pair


@dataclass(frozen=True)
class _Group:
    rows: torch.Tensor  # [spans, rows], of the batch
    slots: torch.Tensor  # [spans, tokens], of the cache
    distances: torch.Tensor  # [spans, rows, tokens], from each row back to each token


class BatchedPass(ReferencePass):
    def __init__(self, batch: Batch, slots: torch.Tensor) -> None:
        super().__init__(batch, slots)
        # Most sites have the same runs, so their indices are sent once.
        self._sent: dict[tuple[_Run, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def linear(self, rows: ReferenceRows, matrix: ReferenceMatrix, site: int) -> ReferenceRows:
        updates = list(updates_at(rows.terms, site))
        if any(update.replacement for _, update, _ in updates):
            return super().linear(rows, matrix, site)
        inputs = rows.values.to(matrix.weight.dtype)
        outputs = functional.linear(inputs, matrix.weight, matrix.bias).float()
        stacks = defaultdict[tuple[object, ...], list[tuple[_Run, LoraPair]]](list)
        for run, update, weight in updates:
            count = run.stop - run.start
            for pair in update.pairs:
                key = _size_class(count), pair.first_output, pair.up.shape
                stacks[key].append(((run.start, count, weight * pair.scale), pair))
        for stack in stacks.values():
            self._add_pairs(inputs, outputs, tuple(run for run, _ in stack), [pair for _, pair in stack])
        for run, update, _ in updates:
            if update.gain_and_shift:
                gain, shift = update.gain_and_shift
                outputs[run, : len(gain)].mul_(gain).add_(shift)
        return rows.holding(outputs)

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, layer: int, style: AttentionStyle
    ) -> torch.Tensor:
        cached_keys, cached_values = self._cache[layer]
        queries, keys, values = (tensor.to(self._cache.dtype) for tensor in (queries, keys, values))
        cached_keys[self._new_slots], cached_values[self._new_slots] = keys, values
        outputs, kv_heads = torch.empty_like(queries), keys.shape[1]
        for group in self._groups:
            visible = (group.distances >= 0) & (group.distances < (style.window or group.slots.shape[1]))
            # The heads that share keys become further rows, since torch's fast kernels take masks or groups, not both.
            folded = queries[group.rows].unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4)
            past = (cached[group.slots].transpose(1, 2) for cached in (cached_keys, cached_values))
            mixed = mix(
                folded.flatten(2, 3), *past, visible=visible.repeat(1, folded.shape[2], 1)[:, None], style=style
            )
            outputs[group.rows] = mixed.unflatten(2, folded.shape[2:4]).permute(0, 3, 1, 2, 4).flatten(2, 3)
        return outputs

    def _add_pairs(
        self, inputs: torch.Tensor, outputs: torch.Tensor, runs: tuple[_Run, ...], pairs: list[LoraPair]
    ) -> None:
        if runs not in self._sent:
            starts, counts, scales = zip(*runs, strict=True)
            is_own = np.arange(max(counts)) < np.array(counts)[:, None]
            factors = send(is_own * np.array(scales)[:, None], self._device, np.float32)
            self._sent[runs] = send(_padded_rows(starts, counts), self._device), factors[..., None]
        rows, factors = self._sent[runs]
        downs, ups = torch.stack([pair.down for pair in pairs]), torch.stack([pair.up for pair in pairs])
        changes = (inputs[rows] @ downs.mT @ ups.mT) * factors
        outputs.narrow(1, pairs[0].first_output, ups.shape[1]).index_add_(0, rows.flatten(), changes.flatten(0, 1))

    @cached_property
    def _new_slots(self) -> torch.Tensor:
        return send(np.concatenate([slots_of(span)[span.first_position :] for span in self._spans]), self._device)

    @cached_property
    def _groups(self) -> list[_Group]:
        alike = defaultdict[tuple[int, int], list[tuple[int, BatchSpan]]](list)
        for start, span in zip(accumulate((span.rows for span in self._spans), initial=0), self._spans, strict=False):
            alike[_size_class(span.rows), _size_class(span.first_position + span.rows)].append((start, span))
        return [group for (_, tokens), members in alike.items() for group in self._split(members, 2**tokens)]

    def _split(self, members: list[tuple[int, BatchSpan]], tokens: int) -> Iterator[_Group]:
        at_once = max(1, _MOST_GATHERED_TOKENS // tokens)
        for first in range(0, len(members), at_once):
            starts, spans = zip(*members[first : first + at_once], strict=True)
            rows = send(_padded_rows(starts, [span.rows for span in spans]), self._device)
            slots = [slots_of(span) for span in spans]
            longest = max(map(len, slots))
            # Padding repeats a slot that was written: a masked NaN would still spoil the sum.
            padded = send([np.pad(own, (0, longest - len(own)), "edge") for own in slots], self._device)
            tokens_back = self.positions[rows].int()[..., None] - torch.arange(longest, device=self._device).int()
            yield _Group(rows, padded, tokens_back)


def _size_class(count: int) -> int:
    """Sizes of one class are within a factor of two, so padding at most doubles the work."""
    return (count - 1).bit_length()


def _padded_rows(starts: Sequence[int], counts: Sequence[int]) -> NDArray[np.int64]:
    """[runs, most rows]. A shorter run repeats its last row."""
    offsets: NDArray[np.int64] = np.minimum(np.arange(max(counts)), np.array(counts)[:, None] - 1)
    return offsets + np.array(starts, np.int64)[:, None]


class BatchedBackend(ReferenceBackend):
    def pack_matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None) -> ReferenceMatrix:
        cure = "Close other engines and models on it, or use a 16-bit dtype, a smaller model or device='cpu'."
        with advice(self.device, "the model's weights", cure, ModelError):
            return super().pack_matrix(parts, bias)

    def pack_adapter(self, updates: Mapping[int, Update]) -> Any:
        with advice(
            self.device, "the adapter", "Unload others, or lower adapter_memory or kv_cache_tokens.", AdapterError
        ):
            return self._place_adapter(updates)

    def begin(self, batch: Batch, cache: Any) -> ReferencePass:
        return BatchedPass(batch, cache.slots)

    def _place_adapter(self, updates: Mapping[int, Update]) -> PackedAdapter:
        return super().pack_adapter(updates)
