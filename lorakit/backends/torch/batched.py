"""The reference backend's pass for a device on which starting an operation costs more than padding it.

Spans of about the same size attend in one operation, and LoRA pairs of one shape multiply in one.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lorakit.backends.indexing import first_seen, slots_of, span_rows
from lorakit.backends.protocol import AttentionStyle, LoraPair
from lorakit.backends.torch.attention import masked_attention, visible_tokens
from lorakit.backends.torch.cache import TorchCache
from lorakit.backends.torch.chunked_scan import ChunkScanner
from lorakit.backends.torch.matrices import AnyMatrix
from lorakit.backends.torch.operations import TorchPass, TorchRows, adapted_linear
from lorakit.backends.torch.updates import apply_gain_and_shift, updates_at
from lorakit.backends.transfer import send
from lorakit.base.batch import Batch, BatchSpan

# This bounds the keys and values that are copied out of the cache, once for each span.
_MOST_GATHERED_TOKENS = 2**17
# Sinks and caps need all of an operation's scores at once, in float32. Its mask grows alike.
_MOST_SCORES = 2**27


class _Run(NamedTuple):
    """Neighbouring rows on one LoRA pair."""

    first_row: int
    rows: int
    scale: float


class _SpanGroup(NamedTuple):
    """Spans that attend in one operation, padded to the largest."""

    rows: torch.Tensor  # [spans, rows], of the batch
    row_positions: torch.Tensor  # [spans, rows]
    lookahead: torch.Tensor  # [spans, rows]
    slots: torch.Tensor  # [spans, tokens], of the cache
    token_positions: torch.Tensor  # [spans, tokens]

    def visible(self, own: slice, style: AttentionStyle) -> torch.Tensor:
        """[spans, rows, tokens], for some of each span's rows."""
        distances = self.row_positions[:, own, None] - self.token_positions[:, None]
        return visible_tokens(distances, self.lookahead[:, own], style)


class _AttentionPlan(NamedTuple):
    """For all the layers that have one window."""

    new_slots: torch.Tensor  # [rows]
    groups: list[_SpanGroup]


class BatchedPass(TorchPass):
    def __init__(self, batch: Batch, cache: TorchCache) -> None:
        super().__init__(batch, cache)
        self._plans: dict[int, _AttentionPlan] = {}  # by window
        # Most sites have the same runs, so their rows and scales are sent once.
        self._sent_runs: dict[tuple[_Run, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def linear(self, rows: TorchRows, matrix: AnyMatrix, site: int) -> TorchRows:
        updates = list(updates_at(rows.terms, site))
        # Replaced rows differ in shape, and are rare.
        if any(update.replacement for _, update, _ in updates):
            return rows.with_values(adapted_linear(rows.values, matrix, rows.terms, site))
        inputs = rows.values.to(matrix.dtype)
        outputs = matrix.multiply(inputs).float()
        alike: dict[object, list[tuple[_Run, LoraPair]]] = defaultdict(list)
        for own, update, weight in updates:
            for pair in update.pairs:
                run = _Run(own.start, own.stop - own.start, weight * pair.scale)
                alike[_size_class(run.rows), pair.first_output, pair.up.shape].append((run, pair))
        for members in alike.values():
            runs, pairs = zip(*members, strict=True)
            self._add_pairs(inputs, outputs, runs, pairs)
        for own, update, _ in updates:
            apply_gain_and_shift(outputs, own, update)
        return rows.with_values(outputs)

    def make_scanner(self) -> ChunkScanner:
        return ChunkScanner(self._spans, self._device)

    def _store(self, keys: torch.Tensor, values: torch.Tensor, layer: int, window: int) -> None:
        cached_keys, cached_values = self._cache.slots(window)[layer]
        new_slots = self._plan(window).new_slots
        cached_keys[new_slots] = keys.to(cached_keys.dtype)
        cached_values[new_slots] = values.to(cached_values.dtype)

    def _mix(
        self, queries: torch.Tensor, layer: int, style: AttentionStyle, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        cached_keys, cached_values = self._cache.slots(style.window)[layer]
        queries = queries.to(cached_keys.dtype)
        outputs = torch.empty_like(queries)
        for group in self._plan(style.window).groups:
            keys = cached_keys[group.slots].transpose(1, 2)
            values = cached_values[group.slots].transpose(1, 2)
            at_once = max(1, _MOST_SCORES // (queries.shape[1] * group.slots.numel()))
            for first in range(0, group.rows.shape[1], at_once):
                own = slice(first, first + at_once)
                rows = group.rows[:, own]
                outputs[rows] = _folded_attention(queries[rows], keys, values, group.visible(own, style), style, sinks)
        return outputs

    def _add_pairs(
        self,
        inputs: torch.Tensor,
        outputs: torch.Tensor,
        runs: tuple[_Run, ...],
        pairs: Sequence[LoraPair],
    ) -> None:
        if runs not in self._sent_runs:
            self._sent_runs[runs] = self._send_runs(runs)
        rows, scales = self._sent_runs[runs]
        downs = torch.stack([pair.down for pair in pairs])
        ups = torch.stack([pair.up for pair in pairs])
        changes = (inputs[rows] @ downs.mT @ ups.mT) * scales
        columns = outputs.narrow(1, pairs[0].first_output, ups.shape[1])
        columns.index_add_(0, rows.flatten(), changes.flatten(0, 1))

    def _send_runs(self, runs: Sequence[_Run]) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows [runs, most rows], and their scales [runs, most rows, 1], which are 0 for padding."""
        starts, counts, scales = zip(*runs, strict=True)
        is_own = np.arange(max(counts)) < np.array(counts)[:, None]
        padded_scales = is_own * np.array(scales)[:, None]
        rows = send(_padded_rows(starts, counts), self._device)
        return rows, send(padded_scales[..., None], self._device, np.float32)

    def _plan(self, window: int) -> _AttentionPlan:
        if window not in self._plans:
            new_slots = np.concatenate([slots_of(span, window)[-span.rows :] for span in self._spans])
            self._plans[window] = _AttentionPlan(send(new_slots, self._device), self._groups(window))
        return self._plans[window]

    def _groups(self, window: int) -> list[_SpanGroup]:
        alike: dict[tuple[int, int], list[tuple[int, BatchSpan]]] = defaultdict(list)
        for rows, span in span_rows(self._spans):
            tokens = span.first_position + span.rows - first_seen(span, window)
            alike[_size_class(span.rows), _size_class(tokens)].append((rows.start, span))
        groups = []
        for (_, token_class), members in alike.items():
            at_once = max(1, _MOST_GATHERED_TOKENS // 2**token_class)
            for first in range(0, len(members), at_once):
                starts, spans = zip(*members[first : first + at_once], strict=True)
                groups.append(self._make_group(starts, spans, window))
        return groups

    def _make_group(self, starts: Sequence[int], spans: Sequence[BatchSpan], window: int) -> _SpanGroup:
        rows = send(_padded_rows(starts, [span.rows for span in spans]), self._device)
        slots = [slots_of(span, window) for span in spans]
        longest = max(map(len, slots))
        # Padding repeats a slot that was written: a masked NaN would still spoil the sum.
        padded = [np.pad(own, (0, longest - len(own)), "edge") for own in slots]
        firsts = send([first_seen(span, window) for span in spans], self._device, np.int32)
        return _SpanGroup(
            rows=rows,
            row_positions=self.positions[rows].int(),
            lookahead=self._lookahead[rows],
            slots=send(padded, self._device),
            token_positions=firsts[:, None] + torch.arange(longest, dtype=torch.int32, device=self._device),
        )


def _folded_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    style: AttentionStyle,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """[spans, rows, heads, head size] to the same. Keys and values are [spans, kv heads, tokens, head size].

    torch's fast kernels take a mask or grouped heads, not both. So the heads that share keys become further rows.
    """
    _, rows, heads, _ = queries.shape
    kv_heads = keys.shape[1]
    heads_per_key = heads // kv_heads
    # [spans, kv heads, heads per key, rows, head size]
    folded = queries.unflatten(2, (kv_heads, heads_per_key)).permute(0, 2, 3, 1, 4)
    mixed = masked_attention(
        folded.flatten(2, 3),
        keys,
        values,
        visible.repeat(1, heads_per_key, 1)[:, None],
        style,
        None if sinks is None else sinks.repeat_interleave(rows).view(kv_heads, -1, 1),
    )
    unfolded: torch.Tensor = mixed.unflatten(2, (heads_per_key, rows))
    return unfolded.permute(0, 3, 1, 2, 4).flatten(2, 3)


def _size_class(count: int) -> int:
    """Sizes of one class are within a factor of two, so padding at most doubles the work."""
    return (count - 1).bit_length()


def _padded_rows(starts: Sequence[int], counts: Sequence[int]) -> NDArray[np.int64]:
    """[runs, most rows]. A shorter run repeats its last row."""
    offsets: NDArray[np.int64] = np.minimum(np.arange(max(counts)), np.array(counts)[:, None] - 1)
    return offsets + np.array(starts, np.int64)[:, None]
