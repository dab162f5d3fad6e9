"""Recurrent layers in plain torch. A `Scanner` does the two parts that reach from one token to the next."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch.nn import functional

from lorakit.backends.indexing import span_rows
from lorakit.backends.recurrence import (
    LENGTH_EPSILON,
    Convolution,
    DeltaNet,
    GatedNorm,
    Mamba2,
    Recurrence,
    Scan,
    ShortConvolution,
)
from lorakit.backends.torch.updates import apply_gain_and_shift, norm_weights, updates_at
from lorakit.base.batch import BatchSpan, StateSlots, Terms


class ScanInputs(NamedTuple):
    """For each row and head: decay the state, write a value at the key, and read at the query."""

    queries: torch.Tensor  # [rows, key heads, key size]
    keys: torch.Tensor  # [rows, key heads, key size]
    values: torch.Tensor  # [rows, heads, value size]
    log_decays: torch.Tensor  # [rows, heads]
    strengths: torch.Tensor  # [rows, heads], which multiply what is written
    is_delta: bool  # whether the state's own value at the key is first taken off the value


class Scanner(Protocol):
    """For the spans of one batch. Each method reads and writes its memory as their `state` says."""

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        """`inputs` is [rows, channels], and `history` is [slots, taps - 1, channels]."""

    def scan(self, inputs: ScanInputs, matrices: torch.Tensor) -> torch.Tensor:
        """`matrices` is [slots, heads, value size, key size]. Gives [rows, heads, value size]."""


def slots_of_state(span: BatchSpan) -> StateSlots:
    """A span that only pads its batch has none."""
    return span.state or StateSlots(None, ())


class RecurrentOperation:
    """`Pass.recur` for one layer, whose `memory` is [slots, floats]."""

    def __init__(self, scanner: Scanner, memory: torch.Tensor, terms: Sequence[Terms]) -> None:
        self._scanner = scanner
        self._memory = memory
        self._terms = terms

    def run(self, rows: torch.Tensor, layer: Recurrence) -> torch.Tensor:
        if isinstance(layer, ShortConvolution):
            input_gate, output_gate, inputs = rows.chunk(3, dim=1)
            return output_gate * self._convolve(input_gate * inputs, layer.convolution)
        if isinstance(layer, DeltaNet):
            return self._delta_net(rows, layer)
        return self._mamba2(rows, layer)

    def _delta_net(self, rows: torch.Tensor, layer: DeltaNet) -> torch.Tensor:
        heads = layer.heads
        widths = [layer.convolution.channels, heads.value_width, heads.count, heads.count]
        inputs, gate, strengths, steps = rows.split_with_sizes(widths, dim=1)
        convolved = functional.silu(self._convolve(inputs, layer.convolution))
        widths = [heads.key_width, heads.key_width, heads.value_width]
        queries, keys, values = convolved.split_with_sizes(widths, dim=1)
        scan_inputs = ScanInputs(
            _unit_length(_split(queries, heads.key_heads)) * heads.key_size**-0.5,
            _unit_length(_split(keys, heads.key_heads)),
            _split(values, heads.count),
            -layer.rates * functional.softplus(steps + layer.step_bias),
            strengths.sigmoid(),
            is_delta=True,
        )
        outputs = self._scanner.scan(scan_inputs, self._matrices(layer))
        outputs = functional.rms_norm(outputs, (heads.value_size,), eps=layer.norm.epsilon)
        return (outputs * self._norm_weights(layer.norm)[:, None]).flatten(1) * functional.silu(gate)

    def _mamba2(self, rows: torch.Tensor, layer: Mamba2) -> torch.Tensor:
        heads = layer.heads
        widths = [heads.value_width, layer.convolution.channels, heads.count]
        gate, inputs, steps = rows.split_with_sizes(widths, dim=1)
        convolved = functional.silu(self._convolve(inputs, layer.convolution))
        widths = [heads.value_width, heads.key_width, heads.key_width]
        values, keys, queries = convolved.split_with_sizes(widths, dim=1)
        steps = functional.softplus(steps + layer.step_bias).clamp(*layer.step_limits)
        scan_inputs = ScanInputs(
            _split(queries, heads.key_heads),
            _split(keys, heads.key_heads),
            _split(values, heads.count),
            -layer.rates * steps,
            steps,
            is_delta=False,
        )
        outputs = self._scanner.scan(scan_inputs, self._matrices(layer))
        outputs = outputs + layer.skip[:, None] * scan_inputs.values
        groups = _split(outputs.flatten(1) * functional.silu(gate), heads.key_heads)
        groups = functional.rms_norm(groups, (groups.shape[2],), eps=layer.norm.epsilon)
        return groups.flatten(1) * self._norm_weights(layer.norm)

    def _convolve(self, inputs: torch.Tensor, convolution: Convolution) -> torch.Tensor:
        history = self._memory[:, : convolution.state_floats]
        history = history.unflatten(1, (convolution.taps - 1, convolution.channels))
        outputs = self._scanner.convolve(inputs, convolution.weight, history) + convolution.bias
        for rows, update, _ in updates_at(self._terms, convolution.site):
            apply_gain_and_shift(outputs, rows, update)
        return outputs

    def _matrices(self, layer: Scan) -> torch.Tensor:
        heads = layer.heads
        matrices: torch.Tensor = self._memory[:, layer.convolution.state_floats : layer.state_floats]
        return matrices.view(-1, heads.count, heads.value_size, heads.key_size)

    def _norm_weights(self, norm: GatedNorm) -> torch.Tensor:
        return norm_weights(norm.weight, self._terms, norm.site)


def _split(rows: torch.Tensor, heads: int) -> torch.Tensor:
    return rows.view(len(rows), heads, -1)


def _unit_length(heads: torch.Tensor) -> torch.Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()


class TokenScanner:
    """The plainest way: one span at a time, and one token at a time."""

    def __init__(self, spans: Sequence[BatchSpan]) -> None:
        self._spans = [(rows, slots_of_state(span)) for rows, span in span_rows(spans)]

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        taps = weight.shape[1]
        outputs = []
        for rows, slots in self._spans:
            extended = torch.cat([_first_state(history, slots), inputs[rows]])
            outputs.append((extended.unfold(0, taps, 1) * weight).sum(-1))
            for count, slot in slots.writes:
                history[slot] = extended[count : count + taps - 1]
        return torch.cat(outputs)

    def scan(self, inputs: ScanInputs, matrices: torch.Tensor) -> torch.Tensor:
        sharers = inputs.values.shape[1] // inputs.keys.shape[1]
        queries = inputs.queries.repeat_interleave(sharers, dim=1)[..., None]
        keys = inputs.keys.repeat_interleave(sharers, dim=1)[..., None]
        values = inputs.values[..., None]
        decays = inputs.log_decays.exp()[..., None, None]
        strengths = inputs.strengths[..., None, None]
        outputs = []
        for rows, slots in self._spans:
            state = _first_state(matrices, slots)
            for count, row in enumerate(range(rows.start, rows.stop), start=1):
                state *= decays[row]
                value = values[row] - state @ keys[row] if inputs.is_delta else values[row]
                state.addcmul_(strengths[row] * value, keys[row].mT)
                outputs.append(state @ queries[row])
                for after, slot in slots.writes:
                    if after == count:
                        matrices[slot] = state
        return torch.stack(outputs)[..., 0]


def _first_state(memory: torch.Tensor, slots: StateSlots) -> torch.Tensor:
    return torch.zeros_like(memory[0]) if slots.read is None else memory[slots.read].clone()
