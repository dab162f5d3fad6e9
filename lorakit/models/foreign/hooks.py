"""Applies adapters to a transformers model, in the places and at the moments that PEFT does.

A projection or a table is changed through its output, row by row. Everything else is changed by
swapping its weights for the time of a pass, and then all the rows must have the same adapter.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lorakit.backends.protocol import Update
from lorakit.backends.torch.updates import adapt_linear, embed
from lorakit.base.batch import Terms
from lorakit.lora.base import Stack, Target
from lorakit.lora.experts.targets import folded
from lorakit.models.foreign.sites import Sites, Usage, is_linear


class _Pass:
    """What the hooks know of the forward pass under way."""

    def __init__(self) -> None:
        self.row_terms: Sequence[Terms] = ()
        self.head_terms: Sequence[Terms] = ()
        self.adapters: list[Any] = []
        self.token_ids = torch.empty(0)

    def changes(self, site: int) -> bool:
        return any(site in adapter.updates for adapter in self.adapters)

    def updates(self, site: int) -> list[tuple[Update, float]]:
        """Those that all the rows share, each with its weight in the blend."""
        return [(adapter.updates[site], weight) for adapter, weight in self.row_terms[-1] if site in adapter.updates]

    def terms(self, rows: int, is_head: bool) -> Sequence[Terms]:
        """The adapters of each row that a module sees. Where its rows are not the batch's, there is only one."""
        terms = self.head_terms if is_head else self.row_terms
        return terms if len(terms) == rows else [self.row_terms[-1]] * rows


class Swaps:
    """Puts other tensors in the place of modules' own, until `undo`."""

    def __init__(self) -> None:
        self._originals: list[tuple[nn.Module, str, torch.Tensor]] = []

    def put(self, module: nn.Module, name: str, values: torch.Tensor) -> None:
        original = getattr(module, name)
        values = values.to(original.dtype)
        self._originals.append((module, name, original))
        is_parameter = isinstance(original, nn.Parameter)
        setattr(module, name, nn.Parameter(values, requires_grad=False) if is_parameter else values)

    def undo(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())


class AdapterHooks:
    def __init__(self, sites: Sites, usage: Usage, rows: int) -> None:
        """`usage` is of a pass over that many `rows`."""
        self._pass = _Pass()
        self._pass_swaps = Swaps()
        # These are as large as the model, so each lasts only while its own layer runs.
        self._expert_swaps = Swaps()
        self._swapped: dict[int, tuple[str, nn.Module, Target]] = {}  # by site
        self._rowwise: set[int] = set()  # the sites whose rows are the batch's, in its order
        modules = sites.modules
        table_rows = modules.targets[modules.embedding].rows
        for name, target in modules.targets.items():
            module = sites.owners[name]
            is_head = name == modules.head
            if target.stack:
                continue
            if target.kind == "embedding":
                module.register_forward_pre_hook(partial(_note_token_ids, self._pass, target.rows == table_rows))
                module.register_forward_hook(partial(_adapt_embedding, self._pass, target.site))
            elif is_linear(module) and usage.is_plain(module) and not target.is_bypassed:
                module.register_forward_hook(partial(_adapt_linear, self._pass, target.site, is_head))
            else:
                self._swapped[target.site] = name, module, target
                continue
            if is_head or (set(usage.calls.get(module, ())) == {(1, rows)} and ".experts." not in name):
                self._rowwise.add(target.site)
        for stacks in modules.stacks.values():
            holder = sites.owners[next(iter(next(iter(stacks.values())).experts[0]))]
            holder.register_forward_pre_hook(partial(_swap_experts, self._pass, self._expert_swaps, stacks))
            # Quantised experts have hooks of their own, which must enclose these.
            holder.register_forward_hook(partial(_restore_experts, self._expert_swaps), prepend=True, always_call=True)

    def can_mix(self, terms: Terms) -> bool:
        """Whether rows with these adapters can share a pass with rows that have others."""
        return all(adapter.updates.keys() <= self._rowwise for adapter, _ in terms)

    @contextmanager
    def applying(self, row_terms: Sequence[Terms], head_terms: Sequence[Terms]) -> Iterator[None]:
        """For one pass. The head may see fewer rows than the layers do."""
        state = self._pass
        try:
            state.row_terms = row_terms
            state.head_terms = head_terms
            state.adapters = list({adapter for terms in set(row_terms) for adapter, _ in terms})
            for adapter, weight in row_terms[-1]:
                for site in adapter.updates.keys() & self._swapped.keys():
                    _swap_weights(self._pass_swaps, *self._swapped[site], adapter.updates[site], weight)
            yield
        finally:
            self._expert_swaps.undo()
            self._pass_swaps.undo()
            state.row_terms = state.head_terms = ()  # they hold the adapters
            state.adapters = []


def _adapt_linear(state: _Pass, site: int, is_head: bool, module: Any, inputs: Any, output: Any) -> Any:
    if not state.changes(site):
        return output
    rows = inputs[0].reshape(-1, inputs[0].shape[-1])
    adapted = adapt_linear(rows, output.reshape(len(rows), output.shape[-1]), state.terms(len(rows), is_head), site)
    return adapted.to(output.dtype).reshape(*output.shape[:-1], adapted.shape[-1])


def _note_token_ids(state: _Pass, is_vocabulary: bool, module: Any, inputs: Any) -> Any:
    """The base's table has no rows for an adapter's own tokens. `_adapt_embedding` adds them."""
    state.token_ids = inputs[0]
    return inputs[0].clamp(max=len(module.weight) - 1) if is_vocabulary else None


def _adapt_embedding(state: _Pass, site: int, module: Any, inputs: Any, output: Any) -> Any:
    if not state.changes(site):
        return output
    ids = state.token_ids.flatten()
    rows = embed(module.weight, ids, state.terms(len(ids), is_head=False), site).to(output.dtype)
    scaled = rows * getattr(module, "embed_scale", 1)
    return scaled.to(output.dtype).view_as(output)


def _swap_weights(swaps: Swaps, name: str, module: Any, target: Target, update: Update, blend_weight: float) -> None:
    """Of a norm, a router, a projection whose weight is read directly, or a convolution's bias."""
    if target.kind == "linear":
        matrix = module.weight.T if target.transposed else module.weight
        matrix, bias = folded(matrix, None if target.bias is None else module.bias, update, blend_weight)
        swaps.put(module, "weight", matrix.T if target.transposed else matrix)
        if bias is not None and target.bias is not None:
            swaps.put(module, "bias", bias)
        return
    if update.norm is not None:
        leaf = name.rpartition(".")[2]  # a router's vector is a target of its own
        swaps.put(module, leaf if isinstance(getattr(module, leaf, None), torch.Tensor) else "weight", update.norm)
    if update.gain_and_shift:
        _, saved_bias_shift = update.gain_and_shift
        swaps.put(module, "bias", module.bias + saved_bias_shift)


def _swap_experts(state: _Pass, swaps: Swaps, stacks: dict[str, Stack], holder: Any, inputs: Any) -> None:
    for name, stack in stacks.items():
        sites = stack.sites
        if not any(map(state.changes, sites)):
            continue
        original = getattr(holder, name)
        weights = torch.empty_like(original)
        biases = getattr(holder, f"{name}_bias").clone() if stack.has_bias else None
        for expert in _chosen_experts(holder, inputs, len(sites)):
            matrix = original[expert].T if stack.transposed else original[expert]
            for update, blend_weight in state.updates(sites[expert]):
                matrix, bias = folded(matrix, None if biases is None else biases[expert], update, blend_weight)
                if biases is not None and bias is not None:
                    biases[expert] = bias
            weights[expert] = matrix.T if stack.transposed else matrix
        swaps.put(holder, name, weights)
        if biases is not None:
            swaps.put(holder, f"{name}_bias", biases)


def _restore_experts(swaps: Swaps, holder: Any, inputs: Any, output: Any) -> None:
    swaps.undo()


def _chosen_experts(holder: Any, inputs: Any, experts: int) -> Sequence[int]:
    """Those whose weights will be read. transformers' usual experts are given the rows, and then their choices."""
    is_usual = hasattr(holder, "is_concatenated") and len(inputs) == 3 and not inputs[1].is_floating_point()
    if not is_usual:
        return range(experts)
    chosen: list[int] = inputs[1].clamp(0, experts - 1).unique().tolist()
    return chosen
