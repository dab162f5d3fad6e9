"""The two parts of a recurrent layer that reach from one token to the next: the convolution and the scan.

A program takes one span and a share of its state, which it keeps in registers from the first row to the
last. So the state is read once, and stored only after the rows that the span names. Prompts, decoding and
drafts all run the same kernels, from tables that a graph can hold. Everything is float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from lorakit.backends.cuda.launching import launch
from lorakit.backends.indexing import span_rows
from lorakit.backends.torch.recurrence import ScanInputs, slots_of_state
from lorakit.base.batch import BatchSpan

_NO_SLOT = -1


class Run(NamedTuple):
    """A span, as the kernels read it. One without rows pads a graph's table."""

    first_row: int = 0
    stop_row: int = 0
    read: int = _NO_SLOT
    first_pause: int = 0
    stop_pause: int = 0


class Pause(NamedTuple):
    """Where a run stores its state. Its last one is at its end, and may store nothing."""

    stop_row: int = 0
    slot: int = _NO_SLOT


_RUN_FIELDS = tl.constexpr(len(Run._fields))
_PAUSE_FIELDS = tl.constexpr(len(Pause._fields))
# What a program takes at a time.
_ROWS = tl.constexpr(16)
_CHANNELS = tl.constexpr(64)
# A single warp holds this much of a head's matrix, so that no token waits at a barrier.
_SCANNED_FLOATS = 1024


def runs_of(spans: Sequence[BatchSpan]) -> tuple[list[Run], list[Pause]]:
    runs = []
    pauses: list[Pause] = []
    for rows, span in span_rows(spans):
        slots = slots_of_state(span)
        own = [Pause(rows.start + count, slot) for count, slot in slots.writes]
        if not own or own[-1].stop_row < rows.stop:
            own.append(Pause(rows.stop))
        read = _NO_SLOT if slots.read is None else slots.read
        runs.append(Run(rows.start, rows.stop, read, len(pauses), len(pauses) + len(own)))
        pauses += own
    return runs, pauses


@dataclass(frozen=True)
class KernelScanner:
    """A `Scanner` for the spans that its tables describe."""

    runs: torch.Tensor  # int64 [runs, fields]
    pauses: torch.Tensor  # int64 [pauses, fields]

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        channels, taps = weight.shape
        out = inputs.new_empty(inputs.shape)
        launch(
            _convolve,
            (len(self.runs), triton.cdiv(channels, _CHANNELS.value)),
            *(inputs, weight.contiguous(), history, out, self.runs, self.pauses),
            row_stride=inputs.stride(0),
            slot_stride=history.stride(0),
            channels=channels,
            taps=taps,
            padded_taps=triton.next_power_of_2(taps),
        )
        return out

    def scan(self, inputs: ScanInputs, matrices: torch.Tensor) -> torch.Tensor:
        _, heads, value_size, key_size = matrices.shape
        vectors = inputs.queries, inputs.keys, inputs.values, inputs.log_decays, inputs.strengths
        out = inputs.values.new_empty(inputs.values.shape)
        padded_keys = triton.next_power_of_2(key_size)
        value_block = min(triton.next_power_of_2(value_size), max(1, _SCANNED_FLOATS // padded_keys))
        launch(
            _scan,
            (len(self.runs), heads, triton.cdiv(value_size, value_block)),
            *(out, matrices, self.runs, self.pauses),
            *(vector.contiguous() for vector in vectors),
            slot_stride=matrices.stride(0),
            heads=heads,
            key_heads=inputs.keys.shape[1],
            key_size=key_size,
            value_size=value_size,
            padded_keys=padded_keys,
            value_block=value_block,
            is_delta=inputs.is_delta,
            num_warps=1,
        )
        return out


@triton.jit
def _fields_of_run(runs):
    run = runs + tl.program_id(0) * _RUN_FIELDS
    return tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3), tl.load(run + 4)


@triton.jit
def _convolve(
    inputs, weight, history, out, runs, pauses,
    row_stride: tl.constexpr, slot_stride: tl.constexpr, channels: tl.constexpr,
    taps: tl.constexpr, padded_taps: tl.constexpr,
):  # fmt: skip
    """The history stands for the `taps - 1` rows before the run's first."""
    first_row, stop_row, read, pause, stop_pause = _fields_of_run(runs)
    channel = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    is_channel = channel < channels
    past = history + read * slot_stride + channel
    has_past = channel < tl.where(read >= 0, channels, 0)
    first_past_row = first_row - (taps - 1)

    start = first_row
    while start < stop_row:
        row = start + tl.arange(0, _ROWS)[:, None]
        inside = (row < stop_row) & is_channel
        total = tl.zeros((_ROWS, _CHANNELS), tl.float32)
        for tap in tl.static_range(taps):
            source = row + tap - (taps - 1)
            own = tl.load(inputs + source * row_stride + channel, inside & (source >= first_row), 0.0)
            earlier = tl.load(past + (source - first_past_row) * channels, has_past & (source < first_row), 0.0)
            total += (own + earlier) * tl.load(weight + channel * taps + tap, is_channel, 0.0)
        tl.store(out + row * channels + channel, total, inside)
        start += _ROWS

    # Any pause may overwrite the slot that was read, so all of the past is taken first.
    age = tl.arange(0, padded_taps)[:, None]
    is_kept = age < taps - 1
    old = tl.load(past + age * channels, has_past & is_kept, 0.0)
    tl.debug_barrier()
    while pause < stop_pause:
        slot = tl.load(pauses + pause * _PAUSE_FIELDS + 1)
        if slot >= 0:
            kept_row = tl.load(pauses + pause * _PAUSE_FIELDS) - (taps - 1) + age
            stored = is_kept & is_channel
            new = tl.load(inputs + kept_row * row_stride + channel, stored & (kept_row >= first_row), 0.0)
            # After fewer rows than taps, some of the history is the old one, moved up.
            is_old = kept_row[:, :, None] == (first_past_row + age)[None, :, :]
            new += tl.sum(tl.where(is_old, old[None, :, :], 0.0), 1)
            tl.store(history + slot * slot_stride + age * channels + channel, new, stored)
        pause += 1


@triton.jit
def _scan(
    out, matrices, runs, pauses, queries, keys, values, log_decays, strengths,
    slot_stride: tl.constexpr, heads: tl.constexpr, key_heads: tl.constexpr,
    key_size: tl.constexpr, value_size: tl.constexpr, padded_keys: tl.constexpr, value_block: tl.constexpr,
    is_delta: tl.constexpr,
):  # fmt: skip
    """Some rows of one head's matrix. Each element of a value has its own row, which no other affects."""
    row, stop_row, read, pause, stop_pause = _fields_of_run(runs)
    key_width: tl.constexpr = key_heads * key_size
    value_width: tl.constexpr = heads * value_size
    head = tl.program_id(1)
    across = tl.arange(0, padded_keys)[None, :]
    along = tl.program_id(2) * value_block + tl.arange(0, value_block)[:, None]
    is_key = across < key_size
    is_value = along < value_size
    key_place = head // (heads // key_heads) * key_size + across
    value_place = head * value_size + along
    places = matrices + value_place * key_size + across
    state = tl.zeros((value_block, padded_keys), tl.float32)
    if read >= 0:
        state = tl.load(places + read * slot_stride, is_key & is_value, 0.0)

    # Each row's inputs are asked for a turn early, so that they arrive while the row before is computed.
    next_query = tl.load(queries + row * key_width + key_place, is_key, 0.0)
    next_key = tl.load(keys + row * key_width + key_place, is_key, 0.0)
    next_value = tl.load(values + row * value_width + value_place, is_value, 0.0)
    next_log_decay = tl.load(log_decays + row * heads + head)
    next_strength = tl.load(strengths + row * heads + head)
    while pause < stop_pause:
        pause_row = tl.load(pauses + pause * _PAUSE_FIELDS)
        while row < pause_row:
            query, key, value, log_decay, strength = next_query, next_key, next_value, next_log_decay, next_strength
            next_row = tl.minimum(row + 1, stop_row - 1)
            next_query = tl.load(queries + next_row * key_width + key_place, is_key, 0.0)
            next_key = tl.load(keys + next_row * key_width + key_place, is_key, 0.0)
            next_value = tl.load(values + next_row * value_width + value_place, is_value, 0.0)
            next_log_decay = tl.load(log_decays + next_row * heads + head)
            next_strength = tl.load(strengths + next_row * heads + head)

            state *= tl.exp(log_decay)
            if is_delta:
                value -= tl.sum(state * key, 1)[:, None]
            state += strength * value * key
            tl.store(out + row * value_width + value_place, tl.sum(state * query, 1)[:, None], is_value)
            row += 1
        slot = tl.load(pauses + pause * _PAUSE_FIELDS + 1)
        if slot >= 0:
            tl.store(places + slot * slot_stride, state, is_key & is_value)
        pause += 1
