"""Holds the CUDA backend to the reference backend, on this GPU and on the model's own weights and shapes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lorakit.backends.cuda.cache import LEAST_BLOCKS, CudaCache
from lorakit.backends.cuda.graphs import Graphs, Variant
from lorakit.backends.cuda.operations import CudaPass, CudaRows
from lorakit.backends.protocol import AttentionStyle, LoraPair, Update
from lorakit.backends.torch.backend import TorchBackend
from lorakit.backends.torch.operations import TorchMatrix, TorchRows
from lorakit.backends.torch.reference import ReferencePass
from lorakit.base.batch import BLOCK_TOKENS, Batch, BatchSpan

# Of a row's length. Rounding to bfloat16 gives about a tenth of this, and a fault several times as much.
_TOLERANCE = 0.05
# Where scores are huge, one key that rounds the other way moves a head's whole result. That is rare, so it is
# allowed of a row, and not of the mean.
_ATTENTION_TOLERANCE = 0.25
_SEQUENCES, _PAST_BLOCKS = 8, 8
_OWN_BLOCKS = (LEAST_BLOCKS - _PAST_BLOCKS) // _SEQUENCES
_PROMPT_ROWS = (19, 1, 3, 1, 2, 17, 1, 1)
# FlashInfer has other kernels for over 16 and over 64 query rows a request.
_TALL_SPANS = (17, 65)
# Long enough for FlashInfer to split it. The last sequence's past reaches beyond the window, up to the second figure.
_PAST_TOKENS, _MOST_PAST_TOKENS = 272, 8400


class MismatchError(Exception):
    """The GPU's result is not the reference's."""


class SelfCheck:
    """A short greedy generation for a few sequences, which takes one step with each variant that it is given."""

    def __init__(self, backend: TorchBackend, graphs: Graphs) -> None:
        self._graphs = graphs
        self._generator = torch.Generator().manual_seed(0)
        self._tokens = list(range(_SEQUENCES))
        self._computed = [0] * _SEQUENCES
        self._pasts = [0] * _SEQUENCES
        self._terms: list[tuple[tuple[Any, float], ...]] = [()] * _SEQUENCES
        # A first step on the base model shows which kinds of layer, and which shapes of matrix, there are.
        seen = self._step(Variant(None, False, False), [2])
        self._make_up_pasts(graphs.cache, max(style.window for style in seen.styles))
        for rows in _TALL_SPANS:
            self._step(Variant(None, False, False), [rows])
            self._computed[0] = 0
        plain = backend.pack_adapter(self._updates(seen.matrices, (16,), gained=False))
        ragged = backend.pack_adapter(self._updates(seen.matrices, (5, 51), gained=True))
        other = backend.pack_adapter(self._updates(seen.matrices, (8, 8, 8), gained=False))
        self._terms = [((plain, 1.0),), ((plain, 1.0),), ((ragged, 1.0),), ()] * 2
        self._terms[1] = (plain, 0.5), (other, -0.75)
        self._step(Variant(None, True, False), _PROMPT_ROWS)

    def check(self, variant: Variant) -> None:
        """The step leaves rows for padding, and verifies drafts once it has more rows than there are sequences."""
        rows = variant.bucket.rows - variant.bucket.rows // 4 if variant.bucket else _SEQUENCES
        count = min(rows, _SEQUENCES)
        spans = [rows // count + (index < rows % count) for index in range(count)]
        spans[1:2] = [min(each, 8) for each in spans[1:2]]  # the blend's rows take two slots each
        self._step(variant, spans, keeps_all=False)

    def _step(self, variant: Variant, rows: Sequence[int], keeps_all: bool = True) -> "_Lockstep":
        graphs, batch = self._graphs, self._batch(rows, variant.adapted)
        # Before the other run, which would leave the right keys and values for a graph that fails to write them.
        replayed = graphs.run(batch, variant).clone() if variant.bucket else None
        step = graphs.load(batch, variant)
        lockstep = _Lockstep(CudaPass(step), ReferencePass(step.batch, graphs.cache.slots))
        logits = graphs.layers(lockstep, step.batch).values
        if variant.bucket and replayed is not None:
            logits = logits[list(batch.logit_rows)]
            _compare(f"the graph for {variant.bucket.rows} rows", replayed, logits)
        for index, token in enumerate(logits.argmax(1).tolist()):
            self._tokens[index] = token
            self._computed[index] += rows[index] if keeps_all else 1
        return lockstep

    def _batch(self, rows: Sequence[int], adapted: bool) -> Batch:
        token_ids, spans, logit_rows = list[int](), [], []
        for index, count in enumerate(rows):
            past, first_own = self._pasts[index], _PAST_BLOCKS + index * _OWN_BLOCKS
            # The first half of the sequences share their past. The others' begin with different blocks.
            shift = 0 if index < _SEQUENCES // 2 else index
            blocks = [(block + shift) % _PAST_BLOCKS for block in range(past // BLOCK_TOKENS)]
            blocks += range(first_own, first_own + _OWN_BLOCKS)
            terms = self._terms[index] if adapted else ()
            spans.append(BatchSpan(count, past + self._computed[index], tuple(blocks), terms, long_rope=index == 2))
            token_ids += [self._tokens[index], *range(3, count + 2)]
            logit_rows.append(len(token_ids) - (count if self._computed[index] else 1))
        return Batch(tuple(token_ids), tuple(spans), tuple(logit_rows))

    def _make_up_pasts(self, cache: CudaCache, window: int) -> None:
        """Random keys and values cost nothing to compute, and a few blocks can stand for a past of any length."""
        past = cache.pages[:, :, :_PAST_BLOCKS, ..., : cache.shape.head_size]
        past.copy_(self._random(*past.shape[1:]))
        longest = min(max(window, _PAST_TOKENS), _MOST_PAST_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS + 2 * BLOCK_TOKENS
        self._pasts = [_PAST_TOKENS] * (_SEQUENCES - 1) + [longest]
        self._computed = [0] * _SEQUENCES

    def _updates(self, matrices: dict[int, torch.Tensor], ranks: Sequence[int], gained: bool) -> dict[int, Update]:
        """Pairs side by side, about as strong as the weights, so that a fault in them cannot pass for rounding."""
        updates = {}
        for site, weight in matrices.items():
            (outputs, inputs), size = weight.shape, float(weight[:1024].float().square().mean().sqrt())
            share, update = outputs // len(ranks), Update()
            for index, rank in enumerate(ranks):
                down, up = self._random(rank, inputs) * size, self._random(share, rank) / math.sqrt(rank)
                update.pairs.append(LoraPair(down, up, index * share, 0.7))
            if gained:
                update.gain_and_shift = 1 + 0.3 * self._random(share), size * self._random(share)
            updates[site] = update
        return updates

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu")


class _Lockstep:
    """A pass that repeats an operation on the reference backend, the first time that it meets it with these shapes.

    Both start from the same rows each time, so rounding does not add up, and a mismatch names its operation.
    """

    def __init__(self, ops: CudaPass, reference: ReferencePass) -> None:
        self.matrices: dict[int, torch.Tensor] = {}  # by site, one of each shape
        self.styles: list[AttentionStyle] = []
        self._ops = ops
        self._reference = reference
        self._met: set[tuple[object, ...]] = set()

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: self._call(name, arguments)

    def _call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        key = (name, *map(_outline, arguments), *(arguments[3:] if name == "normalize" else ()))
        if key in self._met:
            return getattr(self._ops, name)(*arguments)
        self._met.add(key)
        if name == "linear":
            self.matrices[arguments[2]] = arguments[1].weight
        self.styles += [each for each in arguments if isinstance(each, AttentionStyle)]
        copies = [
            TorchRows(each.values.to(torch.float32, copy=True), each.terms) if isinstance(each, CudaRows) else each
            for each in arguments
        ]
        got, expected = getattr(self._ops, name)(*arguments), getattr(self._reference, name)(*copies)
        for own, other in zip((got, *arguments), (expected, *copies), strict=True):  # some work in place
            if isinstance(own, CudaRows):
                _compare(f"{name} on {list(own.values.shape)}", own.values, other.values, name == "attention")
        return got


def _outline(argument: object) -> object:
    match argument:
        case CudaRows():
            return argument.values.shape
        case TorchMatrix():
            return argument.weight.shape
        case AttentionStyle():
            return id(argument)
        case int() | tuple():  # sites, layers, token ids and norms
            return None
    return argument


def _compare(subject: str, got: torch.Tensor, expected: torch.Tensor, is_attention: bool = False) -> None:
    """A row that the model's own numbers make infinite, as float16 can, says nothing about a kernel."""
    lengths = expected.float().norm(dim=1)
    errors = ((got.float() - expected.float()).norm(dim=1) / (lengths + 1e-6))[lengths.isfinite()]
    most = _ATTENTION_TOLERANCE if is_attention else _TOLERANCE
    if len(errors) and not (errors.mean() <= _TOLERANCE and errors.max() <= most):
        raise MismatchError(f"{subject} is off by {float(errors.max()):.0%} in the self-check")
