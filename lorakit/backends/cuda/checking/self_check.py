"""Holds the CUDA backend to the reference backend, on this GPU and the model's own weights and shapes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lorakit.backends.cuda import narrow_kernels
from lorakit.backends.cuda.cache import LEAST_BLOCKS, LEAST_STATE_SLOTS, CudaCache
from lorakit.backends.cuda.checking.lockstep import LEAST_JUDGED_OUTPUTS, Lockstep, compare
from lorakit.backends.cuda.graphs import Graphs, Variant
from lorakit.backends.protocol import LoraPair, Update
from lorakit.backends.torch.backend import TorchBackend
from lorakit.backends.torch.matrices import AnyMatrix, NarrowMatrix
from lorakit.base.batch import BLOCK_TOKENS, Batch, BatchSpan, StateSlots, Terms

_SEQUENCES = 8
_BLEND = 1  # the sequence that runs on a blend
_MOST_BLEND_ROWS = 8  # each takes two rows between the LoRA kernels, and a graph has few to spare
_LONG_ROPE = 2  # the sequence that has long RoPE
_PAST_BLOCKS = 8
_OWN_BLOCKS = (LEAST_BLOCKS - _PAST_BLOCKS) // _SEQUENCES
_PROMPT_ROWS = (19, 1, 3, 1, 2, 17, 1, 1)
# FlashInfer has other kernels for over 16 and over 64 query rows a request, and so do experts for over 64.
_TALL_SPANS = (17, 65)
_PAST_TOKENS = 272  # enough for FlashInfer to split it
_MOST_PAST_TOKENS = 8400  # of the last sequence, whose past reaches beyond the window


class _Replay(NamedTuple):
    """What a graph made of a step."""

    logits: torch.Tensor
    state: torch.Tensor | None


class SelfCheck:
    """A short greedy generation for a few sequences.

    It takes one step with each variant to check.
    """

    def __init__(self, backend: TorchBackend, graphs: Graphs) -> None:
        self._graphs = graphs
        state = graphs.cache.state
        self._state = None if state is None else state[:, :LEAST_STATE_SLOTS]  # a view of the slots that it uses
        self._generator = torch.Generator().manual_seed(0)
        # By sequence: its next token, its made-up past, what it computed since, and its adapters.
        self._tokens = list(range(_SEQUENCES))
        self._pasts = [0] * _SEQUENCES
        self._computed = [0] * _SEQUENCES
        self._terms: list[Terms] = [()] * _SEQUENCES

        # A first step on the base model shows the kinds of layer and the shapes of matrix.
        seen = self._step(Variant(), [2])
        for matrix in seen.matrices.values():
            if isinstance(matrix, NarrowMatrix):
                self._check_narrow(matrix, backend.device)
        self._make_up_pasts(graphs.cache, max((style.window for style in seen.styles), default=0))
        for rows in _TALL_SPANS:
            self._step(Variant(), [rows])
            self._computed[0] = 0
        self._make_up_adapters(backend, seen)
        self._step(Variant(adapted=True), _PROMPT_ROWS)

    def check(self, variant: Variant) -> None:
        """The step leaves rows for padding, and verifies drafts once it has more rows than sequences."""
        total = _SEQUENCES
        if variant.bucket:
            total = variant.bucket.rows - variant.bucket.rows // 4
        count = min(total, _SEQUENCES)
        rows = [total // count + (index < total % count) for index in range(count)]
        if count > _BLEND:
            rows[_BLEND] = min(rows[_BLEND], _MOST_BLEND_ROWS)
        self._step(variant, rows, keeps_all=False)

    def _check_narrow(self, matrix: NarrowMatrix, device: torch.device) -> None:
        """The number of rows picks the kernel. None is left to compile, unchecked, in the middle of serving."""
        counts = narrow_kernels.ROWS_OF_EACH_KERNEL
        inputs = self._random(max(counts), matrix.shape[1]).to(device, matrix.dtype)
        expected = matrix.multiply(inputs)
        for rows in counts:
            got = narrow_kernels.multiply(inputs[:rows], matrix)
            subject = f"a quantised matrix of {list(matrix.shape)} on {rows} rows"
            compare(subject, got, expected[:rows], is_thin=matrix.shape[0] < LEAST_JUDGED_OUTPUTS)

    def _step(self, variant: Variant, rows: Sequence[int], keeps_all: bool = True) -> Lockstep:
        graphs = self._graphs
        batch = self._batch(rows, variant.adapted)
        # The graph runs first. The other run would write keys and values that it may fail to.
        replay = self._replay(batch, variant) if variant.bucket else None
        inputs = graphs.load(batch, variant)
        lockstep = Lockstep(inputs, self._copy_state())
        logits = graphs.layers(lockstep, inputs.batch).values
        if replay:
            logits = logits[list(batch.logit_rows)]  # a padded step has them for every row
            self._compare_replay(f"the graph for {len(inputs.token_ids)} rows", replay, logits)
        for index, token in enumerate(logits.argmax(1).tolist()):
            self._tokens[index] = token
            self._computed[index] += rows[index] if keeps_all else 1
        return lockstep

    def _replay(self, batch: Batch, variant: Variant) -> _Replay:
        """Puts the state back afterwards, so that the same step can run again."""
        earlier = self._copy_state()
        logits = self._graphs.run(batch, variant)
        later = self._copy_state()
        if self._state is not None and earlier is not None:
            self._state.copy_(earlier)
        return _Replay(logits, later)

    def _compare_replay(self, subject: str, replay: _Replay, logits: torch.Tensor) -> None:
        compare(subject, replay.logits, logits)
        if self._state is not None and replay.state is not None:
            for replayed, expected in zip(replay.state, self._state, strict=True):
                compare(f"the state after {subject}", replayed, expected)

    def _copy_state(self) -> torch.Tensor | None:
        return None if self._state is None else self._state.clone()

    def _batch(self, rows: Sequence[int], adapted: bool) -> Batch:
        token_ids: list[int] = []
        spans = []
        logit_rows = []
        for index, count in enumerate(rows):
            span = BatchSpan(
                rows=count,
                first_position=self._pasts[index] + self._computed[index],
                blocks=self._blocks(index),
                window_blocks=self._blocks(index),
                terms=self._terms[index] if adapted else (),
                state=_state_slots(index, count),
                long_rope=index == _LONG_ROPE,
            )
            spans.append(span)
            # A prompt goes on from its last row, and drafts from their first, as if wrong.
            is_prompt = self._computed[index] == 0
            logit_rows.append(len(token_ids) + (count - 1 if is_prompt else 0))
            token_ids += [self._tokens[index], *range(3, count + 2)]
        return Batch(tuple(token_ids), tuple(spans), tuple(logit_rows))

    def _blocks(self, index: int) -> tuple[int, ...]:
        # The first half of the sequences share their past. The others' begin with different blocks.
        shift = 0 if index < _SEQUENCES // 2 else index
        past = [(block + shift) % _PAST_BLOCKS for block in range(self._pasts[index] // BLOCK_TOKENS)]
        first_own = _PAST_BLOCKS + index * _OWN_BLOCKS
        return (*past, *range(first_own, first_own + _OWN_BLOCKS))

    def _make_up_pasts(self, cache: CudaCache, window: int) -> None:
        """Random keys and values cost nothing to compute, and a few blocks can stand for any length."""
        for group in filter(None, (cache.full, cache.windowed)):
            past = group.pages[:, :, :_PAST_BLOCKS, ..., : group.shape.head_size]
            past.copy_(self._random(*past.shape[1:]))
        reach = min(max(window, _PAST_TOKENS), _MOST_PAST_TOKENS)
        longest = (reach // BLOCK_TOKENS + 2) * BLOCK_TOKENS
        self._pasts = [_PAST_TOKENS] * (_SEQUENCES - 1) + [longest]
        self._computed = [0] * _SEQUENCES

    def _make_up_adapters(self, backend: TorchBackend, seen: Lockstep) -> None:
        matrices = {site: each for site, each in seen.matrices.items() if each.shape[0] >= LEAST_JUDGED_OUTPUTS}
        for first_site, experts in seen.mixtures.items():
            for expert in range(0, len(experts.matrices), 2):  # so that a row has experts with and without
                site = first_site + 2 * expert
                matrices[site], matrices[site + 1] = experts.matrices[expert]

        def adapter(*ranks: int, has_gain: bool = False) -> Any:
            updates = {site: self._update(matrix, ranks, has_gain) for site, matrix in matrices.items()}
            return backend.pack_adapter(updates)

        plain = adapter(16)
        ragged = adapter(5, 51, has_gain=True)
        other = adapter(8, 8, 8)
        self._terms = [((plain, 1.0),), ((plain, 1.0),), ((ragged, 1.0),), ()] * 2
        self._terms[_BLEND] = (plain, 0.5), (other, -0.75)

    def _update(self, matrix: AnyMatrix, ranks: Sequence[int], has_gain: bool) -> Update:
        """Pairs side by side, about as strong as the weights, so that a fault cannot pass for rounding."""
        outputs, inputs = matrix.shape
        magnitude = float(matrix.rows(0, 1024).float().square().mean().sqrt())
        share = outputs // len(ranks)
        update = Update()
        for index, rank in enumerate(ranks):
            down = self._random(rank, inputs) * magnitude
            up = self._random(share, rank) / math.sqrt(rank)
            update.pairs.append(LoraPair(down, up, index * share, 0.7))
        if has_gain:
            update.gain_and_shift = 1 + 0.3 * self._random(share), magnitude * self._random(share)
        return update

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu")


def _state_slots(sequence: int, rows: int) -> StateSlots:
    """The first sequence overwrites its state before it takes a snapshot. The second starts anew."""
    if sequence == 0:
        return StateSlots(0, ((1, 0), (rows, 1)))
    return StateSlots(None, ((rows, 2),) if sequence == 1 else ())
