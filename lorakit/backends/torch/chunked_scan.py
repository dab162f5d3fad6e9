"""A `Scanner` for a device on which starting an operation costs more than padding it.

Spans are cut into *chunks*, which end wherever a state is written. What happens within chunks is
computed for all of them at once, in products of matrices. Only the state goes from one to the next.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from lorakit.backends.indexing import span_rows
from lorakit.backends.torch.recurrence import ScanInputs, slots_of_state
from lorakit.backends.transfer import send
from lorakit.base.batch import BatchSpan, StateSlots

_CHUNK_ROWS = 64


class _CutSpan(NamedTuple):
    first_row: int
    edges: list[int]  # of its chunks, from 0 to its number of rows
    slots: StateSlots


class _Reads(NamedTuple):
    slots: torch.Tensor  # [spans]
    is_fresh: torch.Tensor  # [spans], for those that start from zeros

    def gather(self, memory: torch.Tensor) -> torch.Tensor:
        states = memory[self.slots]
        return states.masked_fill_(self.is_fresh.view(-1, *[1] * (states.ndim - 1)), 0)


class _Writes(NamedTuple):
    sources: torch.Tensor
    slots: torch.Tensor


class _SpanGroup(NamedTuple):
    """Spans that are scanned together, padded to the most chunks and to the longest."""

    rows: torch.Tensor  # [chunks, spans, chunk rows], of the batch. Padding repeats a row of the same span
    is_padding: torch.Tensor  # likewise
    own_places: torch.Tensor  # where the flattened `rows` are not padding
    reads: _Reads
    writes: dict[int, _Writes]  # after each chunk that has any. The sources are spans of the group


class ChunkScanner:
    def __init__(self, spans: Sequence[BatchSpan], device: torch.device) -> None:
        self._spans = [_cut(rows, slots_of_state(span)) for rows, span in span_rows(spans)]
        self._device = device
        self._windows: dict[int, tuple[torch.Tensor, _Writes]] = {}

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        taps = weight.shape[1]
        if taps not in self._windows:
            self._windows[taps] = self._plan_windows(taps)
        windows, writes = self._windows[taps]
        extended = torch.cat([inputs, self._reads.gather(history).flatten(0, 1)])
        history[writes.slots] = extended[writes.sources]
        return (extended[windows] * weight.T).sum(1)

    def scan(self, inputs: ScanInputs, matrices: torch.Tensor) -> torch.Tensor:
        outputs = inputs.values.new_empty(inputs.values.shape)
        for group in self._groups:
            padded = _scan_group(inputs, matrices, group).transpose(2, 3).flatten(0, 2)
            outputs[group.rows.flatten()[group.own_places]] = padded[group.own_places]
        return outputs

    def _plan_windows(self, taps: int) -> tuple[torch.Tensor, _Writes]:
        """Each row's inputs, [rows, taps], and each written history: among all rows and then all histories."""
        total_rows = sum(span.edges[-1] for span in self._spans)
        windows = []
        sources = []
        slots = []
        for index, span in enumerate(self._spans):
            past = total_rows + index * (taps - 1) + np.arange(taps - 1)
            extended = np.concatenate([past, span.first_row + np.arange(span.edges[-1])])
            windows.append(np.lib.stride_tricks.sliding_window_view(extended, taps))
            for count, slot in span.slots.writes:
                sources.append(extended[count : count + taps - 1])
                slots.append(slot)
        writes = _Writes(self._send(sources).view(len(slots), taps - 1), self._send(slots))
        return self._send(np.concatenate(windows)), writes

    @cached_property
    def _reads(self) -> _Reads:
        return self._plan_reads(self._spans)

    def _plan_reads(self, spans: Sequence[_CutSpan]) -> _Reads:
        is_fresh = send([span.slots.read is None for span in spans], self._device)
        return _Reads(self._send([span.slots.read or 0 for span in spans]), is_fresh)

    @cached_property
    def _groups(self) -> list[_SpanGroup]:
        """Within a group, the numbers of chunks and their greatest lengths differ by a factor of two at most."""
        alike: dict[tuple[int, int], list[_CutSpan]] = defaultdict(list)
        for span in self._spans:
            lengths = np.diff(span.edges).tolist()
            alike[len(lengths).bit_length(), max(lengths).bit_length()].append(span)
        return [self._make_group(spans) for spans in alike.values()]

    def _make_group(self, spans: Sequence[_CutSpan]) -> _SpanGroup:
        chunks = max(len(span.edges) - 1 for span in spans)
        longest = max(np.diff(span.edges).max() for span in spans)
        rows = np.empty((chunks, len(spans), longest), np.int64)
        is_padding = np.ones(rows.shape, bool)
        writes: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for index, span in enumerate(spans):
            rows[:, index] = span.first_row
            for chunk, (start, stop) in enumerate(pairwise(span.edges)):
                rows[chunk, index, : stop - start] += np.arange(start, stop)
                is_padding[chunk, index, : stop - start] = False
            for count, slot in span.slots.writes:
                writes[span.edges.index(count) - 1].append((index, slot))
        return _SpanGroup(
            self._send(rows),
            send(is_padding, self._device),
            self._send(np.flatnonzero(~is_padding)),
            self._plan_reads(spans),
            {chunk: _Writes(*self._send(np.transpose(pairs))) for chunk, pairs in writes.items()},
        )

    def _send(self, indices: object) -> torch.Tensor:
        return send(indices, self._device, np.int64)


def _cut(rows: slice, slots: StateSlots) -> _CutSpan:
    count = rows.stop - rows.start
    stops = sorted({0, count, *(after for after, _ in slots.writes)})
    edges = [edge for start, stop in pairwise(stops) for edge in range(start, stop, _CHUNK_ROWS)]
    return _CutSpan(rows.start, [*edges, count], slots)


def _scan_group(inputs: ScanInputs, matrices: torch.Tensor, group: _SpanGroup) -> torch.Tensor:
    """Gives [chunks, spans, heads, chunk rows, value size]. The tensors in between are laid out alike."""
    sharers = inputs.values.shape[1] // inputs.keys.shape[1]
    queries = inputs.queries[group.rows].transpose(2, 3).repeat_interleave(sharers, dim=2)
    keys = inputs.keys[group.rows].transpose(2, 3).repeat_interleave(sharers, dim=2)
    # Padding neither decays the state nor writes to it.
    is_padding = group.is_padding[..., None]
    log_decays = inputs.log_decays[group.rows].masked_fill(is_padding, 0).mT[..., None]
    strengths = inputs.strengths[group.rows].masked_fill(is_padding, 0).mT[..., None]
    written = strengths * inputs.values[group.rows].transpose(2, 3)

    since_start = log_decays.cumsum(-2).exp()
    # From each column's token to each row's. Differences of the sums above would lose precision.
    between = log_decays.expand(*log_decays.shape[:-1], group.rows.shape[2]).tril(-1).cumsum(-2).exp().tril()
    scores = (queries @ keys.mT) * between
    decayed_queries = queries * since_start
    decayed_keys = keys * between[..., -1, :, None]

    probes = None  # what each row takes off its value is its probe times the state at the chunk's start
    if inputs.is_delta:
        probes = strengths * since_start * keys
        if group.rows.shape[2] > 1:
            # A row also sees what the chunk's earlier rows wrote, which makes a triangular system.
            overlaps = strengths * (keys @ keys.mT) * between
            solved = torch.linalg.solve_triangular(
                overlaps, torch.cat([written, probes], dim=-1), upper=False, unitriangular=True
            )
            written, probes = solved.tensor_split([written.shape[-1]], dim=-1)

    state = group.reads.gather(matrices)
    outputs = []
    for chunk, values in enumerate(written):
        changes = values if probes is None else values - probes[chunk] @ state.mT
        outputs.append(decayed_queries[chunk] @ state.mT + scores[chunk] @ changes)
        state = torch.addcmul(changes.mT @ decayed_keys[chunk], state, since_start[chunk, ..., -1:, :])
        if writes := group.writes.get(chunk):
            matrices[writes.slots] = state[writes.sources]
    return torch.stack(outputs)
