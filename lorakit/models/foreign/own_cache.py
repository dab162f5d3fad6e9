"""Runs each sequence alone, on the cache that transformers makes for it."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from lorakit.backends.indexing import span_rows
from lorakit.backends.protocol import CacheLayout, StateShape
from lorakit.backends.torch.operations import TorchPass
from lorakit.base.batch import Batch, Terms
from lorakit.models.foreign.cache_sizes import CacheSize, layout_of_growth, tensors_in
from lorakit.models.foreign.layers import Layers, Results, Wanted
from lorakit.models.foreign.probe import CUT, NEIGHBOUR, TOKENS, Probe


@dataclass(frozen=True)
class Continuation:
    """How a model goes on from its cache."""

    takes: Literal["chunks", "single tokens", "nothing"]
    # `generate` gives most models their positions and a mask. A few count positions in a way of their own.
    is_told_positions: bool = False


@dataclass
class _History:
    """One sequence so far."""

    token_ids: list[int] = field(default_factory=list)
    terms: list[Terms] = field(default_factory=list)  # for each token
    cache: Any = None  # of all of those tokens, or None if they are to be computed again


class OwnCacheRunner:
    def __init__(self, layers: Layers, probe: Probe) -> None:
        """Takes the fastest continuation that gives the right answer. Computing everything again always does."""
        self._layers = layers
        self.continuation = Continuation("nothing")
        self.cache_layout = CacheLayout(state=StateShape(layers=1, floats=1))  # only its tokens are kept
        ways: list[Literal["chunks", "single tokens"]] = ["chunks", "single tokens"] if layers.cache_name else []
        for takes in ways:
            trials = [self._try(Continuation(takes, is_told), probe) for is_told in (True, False)]
            error, continuation, layout = min(trials, key=lambda trial: trial[0])
            if math.isfinite(error) and not (takes == "chunks" and layout.state and self._drops_state(continuation)):
                self.continuation = continuation
                self.cache_layout = layout
                return

    def run(self, ops: TorchPass, batch: Batch) -> Iterator[Results]:
        wanted = Wanted(batch.logit_rows, batch.hidden_rows)
        for rows, span in span_rows(batch.spans):
            assert span.own_cache is not None
            if span.first_position == 0:
                span.own_cache.contents = _History()
            history = span.own_cache.contents
            assert len(history.token_ids) == span.first_position
            own = wanted.within(range(rows.start, rows.stop))
            results = self._extend(history, batch.token_ids[rows], span.terms, own, self.continuation)
            if results:
                yield results

    def _extend(
        self, history: _History, token_ids: tuple[int, ...], terms: Terms, wanted: Wanted, continuation: Continuation
    ) -> Results | None:
        past = len(history.token_ids)
        history.token_ids += token_ids
        history.terms += [terms] * len(token_ids)
        fits = continuation.takes == "chunks" or len(token_ids) == 1
        cache = history.cache if fits else None
        history.cache = None
        if cache is None and not wanted and continuation.takes != "chunks":
            return None  # the prompt is computed in one piece, once it is all there

        start = 0 if cache is None else past
        inputs = self._inputs(start, len(history.token_ids), cache, continuation)
        shift = past - start
        wanted = Wanted([row + shift for row in wanted.logits], [row + shift for row in wanted.hidden])
        results = self._layers.run(history.token_ids[start:], history.terms[start:], wanted, **inputs)
        if continuation.takes != "nothing":
            history.cache = results.cache
        return results

    def _inputs(self, start: int, stop: int, cache: Any, continuation: Continuation) -> dict[str, Any]:
        layers = self._layers
        inputs: dict[str, Any] = {"use_cache": continuation.takes != "nothing"}
        if cache is not None:
            inputs[str(layers.cache_name)] = cache
        if continuation.is_told_positions:
            told = {
                "position_ids": torch.arange(start, stop, device=layers.device)[None],
                "attention_mask": torch.ones(1, stop, dtype=torch.long, device=layers.device),
            }
            inputs |= {name: values for name, values in told.items() if name in layers.arguments}
        return inputs

    def _try(self, continuation: Continuation, probe: Probe) -> tuple[float, Continuation, CacheLayout]:
        """Runs the probe in pieces, with another sequence in between, in case the model keeps state in its modules."""
        pieces = [TOKENS[CUT:-1], TOKENS[-1:]] if continuation.takes == "chunks" else [(each,) for each in TOKENS[CUT:]]
        history = _History()
        logits = []
        try:
            self._extend(history, TOKENS[:CUT], (), Wanted([0]), continuation)
            first_size = CacheSize.of(history.cache, CUT)
            self._extend(_History(), NEIGHBOUR, (), Wanted([0]), continuation)
            for piece in pieces:
                results = self._extend(history, piece, (), Wanted(range(len(piece))), continuation)
                assert results is not None
                logits.append(results.logits)
        except Exception:  # each model fails in its own way on a cache that it cannot continue
            history.cache = None
        if history.cache is None:
            return math.inf, continuation, self.cache_layout
        layout = layout_of_growth(first_size, CacheSize.of(history.cache, len(TOKENS)), self._layers.model.dtype)
        return probe.error(torch.cat(logits)), continuation, layout

    def _drops_state(self, continuation: Continuation) -> bool:
        """Whether a chunk ignores a part of the cache that a single token reads, as it does in Mamba.

        Rounding to 16 bits would hide that from the probe. A NaN in that part shows whether it is read.
        """
        start = _History()
        self._extend(start, TOKENS[:CUT], (), Wanted([0]), continuation)

        def is_read(attribute: str, token_ids: tuple[int, ...]) -> bool:
            history = copy.deepcopy(start)
            for name, tensor in tensors_in(history.cache, set()):
                if name == attribute and tensor.is_floating_point():
                    tensor.fill_(torch.nan)
            results = self._extend(history, token_ids, (), Wanted([0]), continuation)
            return results is not None and bool(results.logits.isnan().any())

        attributes = {name for name, _ in tensors_in(start.cache, set())}
        return any(not is_read(name, TOKENS[CUT:]) and is_read(name, TOKENS[-1:]) for name in attributes)
