"""Runs a whole batch through transformers' layers at once, with their attention swapped for our paged one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from lorakit.backends.protocol import AttentionStyle, CacheSizes
from lorakit.backends.torch.operations import TorchPass
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.batch import Batch, BatchSpan
from lorakit.base.errors import ModelError
from lorakit.models.caches import SequenceCaches
from lorakit.models.families.base import SLIDING_ATTENTION
from lorakit.models.foreign.layers import Layers, Results, Wanted
from lorakit.models.foreign.probe import CUT, NEIGHBOUR, TOKENS, Probe
from lorakit.models.rope import FULL_ATTENTION, NO_ROPE

_NAME = "lorakit_paged"


@dataclass(frozen=True, eq=False)
class _MaskRule:
    """Goes through the layers in the place of a mask, and so tells each one's window."""

    is_visible: Callable[..., torch.Tensor]  # by batch, head, query and key

    def window(self, context: int, device: torch.device) -> int:
        """0 for none. Two queries in a row tell a window from a chunk, which has a fixed start."""
        keys = torch.arange(context + 3, device=device)
        zero = keys[0]
        queries = keys[context : context + 2, None]
        visible = self.is_visible(zero, zero, queries, keys[None]).expand(2, -1)
        distances = queries - keys
        if torch.equal(visible, distances >= 0):
            return 0
        window = int(visible[0].sum())
        if not torch.equal(visible, (distances >= 0) & (distances < window)):
            raise ModelError("its attention has a mask of its own")
        return window


@dataclass
class _Survey:
    """Stands in for attention in a dry run, and notes what each call needs of the cache."""

    context: int
    caches: SequenceCaches = field(default_factory=SequenceCaches)
    calls: list[tuple[int, AttentionStyle]] = field(default_factory=list)  # each with its layer in the cache
    windows: dict[_MaskRule, int] = field(default_factory=dict)

    def __call__(self, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> torch.Tensor:
        extras = [name for name, each in options.items() if isinstance(each, torch.Tensor) and name != "position_ids"]
        if extras or value.shape != key.shape or key.shape[2] != query.shape[2]:
            raise ModelError("its attention takes more than keys and values of one size")
        if not isinstance(mask, _MaskRule):
            raise ModelError("its attention has a mask of its own")
        if mask not in self.windows:
            self.windows[mask] = mask.window(self.context, query.device)
        _, kv_heads, _, head_size = key.shape
        style = AttentionStyle(
            *NO_ROPE,  # the model's layers have turned the queries and keys already
            scale=options.get("scaling") or head_size**-0.5,
            window=self.windows[mask],
            cap=options.get("softcap") or 0.0,
        )
        self.calls.append((self.caches.add_attention(kv_heads, head_size, style.window), style))
        result: torch.Tensor = query.transpose(1, 2).contiguous()
        return result


@dataclass
class _PagedAttention:
    ops: TorchPass
    calls: Iterator[tuple[int, AttentionStyle]]

    def __call__(self, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> torch.Tensor:
        queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return self.ops.attend(queries, keys, values, *next(self.calls))[None].contiguous()


# Not an argument, since many models do not pass theirs on to attention.
_attention: ContextVar[_Survey | _PagedAttention] = ContextVar("attention")


class PagedRunner:
    """Raises if the model's answer would change when its rows are chunked and mixed with others."""

    def __init__(self, layers: Layers, backend: ReferenceBackend, probe: Probe, context: int) -> None:
        _require_ordinary_config(layers.model.config.get_text_config())
        self._layers = layers
        self._backend = backend
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, _keep_mask_rule)
        layers.model.set_attn_implementation(_NAME)
        try:
            survey = _Survey(context)
            with _attending(survey):
                layers.run(TOKENS, [()] * len(TOKENS), Wanted(), use_cache=False)
            if not survey.calls:
                raise ModelError("it has no attention that can be swapped")
            self._calls = survey.calls
            self.cache_layout = survey.caches.layout
            self._check(probe)
        except Exception:
            layers.model.set_attn_implementation("eager")
            raise

    def run(self, ops: TorchPass, batch: Batch) -> Iterator[Results]:
        """Spans share a pass, but for those whose adapter needs one to itself. The results are in the rows' order."""
        for part in _parts(batch, self._layers.hooks.can_mix):
            yield self._run_pass(ops if part is batch else ops.for_part(part), part)

    def _run_pass(self, ops: TorchPass, batch: Batch) -> Results:
        wanted = Wanted(batch.logit_rows, batch.hidden_rows)
        inputs = {"position_ids": ops.positions[None], "use_cache": False}
        with _attending(_PagedAttention(ops, iter(self._calls))):
            return self._layers.run(batch.token_ids, ops.terms, wanted, **inputs)

    def _check(self, probe: Probe) -> None:
        cache = self._backend.allocate_cache(self.cache_layout, CacheSizes(2, window_blocks=2))
        first = Batch(TOKENS[:CUT], spans=(BatchSpan(CUT, 0, blocks=(0,), window_blocks=(0,)),), logit_rows=())
        self._run_pass(self._backend.begin(first, cache), first)

        token_ids = NEIGHBOUR + TOKENS[CUT:]
        spans = (
            BatchSpan(len(NEIGHBOUR), 0, blocks=(1,), window_blocks=(1,)),
            BatchSpan(len(TOKENS) - CUT, CUT, blocks=(0,), window_blocks=(0,)),
        )
        second = Batch(token_ids, spans, logit_rows=tuple(range(len(NEIGHBOUR), len(token_ids))))
        # In 16 bits, rounding would hide a weak convolution across the rows. Nothing hides a NaN.
        handle = self._layers.model.get_input_embeddings().register_forward_hook(_spoil_neighbour)
        try:
            logits = self._run_pass(self._backend.begin(second, cache), second).logits
        finally:
            handle.remove()
        if math.isinf(probe.error(logits)):
            raise ModelError("its answer changes when rows are mixed")


def _require_ordinary_config(config: Any) -> None:
    """These begin to matter only in a long prompt, so the probe would pass."""
    unusual = set(getattr(config, "layer_types", None) or ()) - {FULL_ATTENTION, SLIDING_ATTENTION}
    if unusual:
        raise ModelError(f"it has {min(unusual)} layers")
    if getattr(config, "attn_temperature_tuning", False):
        raise ModelError("its attention reads the length of transformers' cache")


def _parts(batch: Batch, can_mix: Callable[..., bool]) -> Iterator[Batch]:
    """Runs of neighbouring spans that can share a pass."""
    runs: list[list[BatchSpan]] = []
    for span in batch.spans:
        before = runs[-1][-1].terms if runs else None
        if before is not None and (before == span.terms or (can_mix(before) and can_mix(span.terms))):
            runs[-1].append(span)
        else:
            runs.append([span])
    if len(runs) == 1:
        yield batch
        return
    start = 0
    for spans in runs:
        stop = start + sum(span.rows for span in spans)
        wanted = Wanted(batch.logit_rows, batch.hidden_rows).within(range(start, stop))
        yield Batch(batch.token_ids[start:stop], tuple(spans), tuple(wanted.logits), hidden_rows=tuple(wanted.hidden))
        start = stop


@contextmanager
def _attending(attention: _Survey | _PagedAttention) -> Iterator[None]:
    token = _attention.set(attention)
    try:
        yield
    finally:
        _attention.reset(token)


def _attend(module: nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    """Takes [1, heads, rows, head size], and gives [1, rows, heads, head size]."""
    return _attention.get()(query, key, value, attention_mask, options), None


def _keep_mask_rule(*, mask_function: Any, **options: Any) -> _MaskRule:
    return _MaskRule(mask_function)


def _spoil_neighbour(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
    output[..., : len(NEIGHBOUR), :] = torch.nan
