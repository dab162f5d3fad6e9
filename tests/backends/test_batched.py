"""The reference pass for GPUs against the plain one."""

import attention_cases as cases
import pytest
import torch
from caches import allocate, in_both_groups
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lorakit import LorakitError
from lorakit.backends.devices import GPU
from lorakit.backends.indexing import slots_of
from lorakit.backends.protocol import CacheShape, LoraPair, Replacement, Update
from lorakit.backends.torch import batched
from lorakit.backends.torch.attention import without_cudnn_attention
from lorakit.backends.torch.batched import BatchedPass
from lorakit.backends.torch.cache import TorchCache
from lorakit.backends.torch.operations import TorchRows
from lorakit.backends.torch.reference import ReferenceBackend, ReferencePass
from lorakit.base.batch import Batch, BatchSpan, ImageView

BACKEND = ReferenceBackend(torch.device("cpu"), torch.float32)
BACKEND.profile = GPU


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def batch_of(spans):
    return Batch((0,) * sum(span.rows for span in spans), in_both_groups(spans), ())


@pytest.mark.parametrize(("window", "cap"), [(0, 0.0), (17, 0.0), (16, 2.0)])
def test_attention(monkeypatch, window, cap):
    monkeypatch.setattr(batched, "_MOST_GATHERED_TOKENS", 256)
    for seed in range(8):
        batch, slots = batch_of(cases.random_spans(seed, 60)), torch.full((1, 2, 16 * cases.BLOCKS, 2, 8), torch.nan)
        for span in batch.spans:  # what was never written is NaN
            slots[:, :, slots_of(span)[: span.first_position]] = random(2, span.first_position, 2, 8, seed=seed)
        tensors = [random(len(batch.token_ids), heads, 8, seed=index) for index, heads in enumerate((6, 2, 2))]
        got, expected = (
            kind(batch, TorchCache(slots.device, slots.clone(), slots.clone())).attend(
                *tensors, 0, cases.style_of(8, window, cap)
            )
            for kind in (BatchedPass, ReferencePass)
        )
        torch.testing.assert_close(got, expected)


def adapter(*ranks, seed=0, **others):
    pairs = [
        LoraPair(random(rank, 12, seed=seed), random(9, rank, seed=seed + 1), 10 * index, 0.1 * (seed + 1))
        for index, rank in enumerate(ranks)
    ]
    return BACKEND.pack_adapter({0: Update(pairs=pairs, **others)})


def project(kind, batch):
    ops = kind(batch, TorchCache(torch.device("cpu")))
    rows = TorchRows(random(len(batch.token_ids), 12), ops.terms)
    return ops.linear(rows, BACKEND.pack_matrix([random(20, 12, seed=5)], random(20)), 0).values


@pytest.mark.parametrize("replacement", [None, Replacement(torch.tensor([3]), random(1, 12))])
def test_projections(replacement):
    first, second = adapter(4, 4, seed=1), adapter(4, 2, seed=2)
    gained = adapter(4, seed=3, gain_and_shift=(random(9), random(9, seed=1)), replacement=replacement)
    blends = [((first, 1.0),), (), ((second, 1.0),), ((first, 0.5), (second, -2.0)), ((gained, 1.0),), ((first, 1.0),)]
    batch = batch_of([BatchSpan(rows, 0, (), terms) for rows, terms in zip((3, 2, 4, 3, 1, 1), blends, strict=True)])
    torch.testing.assert_close(project(BatchedPass, batch), project(ReferencePass, batch))


def test_more_requests_on_more_adapters_start_no_more_operations():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            self.count += 1
            return operation(*arguments, **options or {})

    def operations(requests):
        spans = [BatchSpan(1, 8 + index % 8, (index,), ((adapter(4, 4), 1.0),)) for index in range(requests)]
        batch, cache = batch_of(spans), allocate(BACKEND, CacheShape(1, 1, 4), requests)
        with Counter() as counter:
            heads = project(BatchedPass, batch).view(requests, 5, 4).split([3, 1, 1], dim=1)
            BACKEND.begin(batch, cache).attend(*heads, 0, cases.style_of(4))
        return counter.count

    assert operations(32) == operations(4)


def test_weights_and_adapters_that_do_not_fit_give_advice(monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**29, 24 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 20 * 2**30)
    monkeypatch.setattr(torch.Tensor, "to", run_out)
    with pytest.raises(LorakitError, match=r"the model's weights\. Of its 24\.0 GiB.*0\.5 GiB is free.*smaller model"):
        BACKEND.pack_matrix([random(2, 2)])
    with pytest.raises(LorakitError, match=r"the adapter\. .*adapter_memory"):
        adapter(1)


@pytest.mark.parametrize("kind", [BatchedPass, ReferencePass])
def test_attention_never_runs_on_cudnn(kind, monkeypatch):
    attention, seen = functional.scaled_dot_product_attention, []

    def watched(*arguments, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*arguments, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    image = ImageView(BACKEND.pack_image_memory(CacheShape(1, 1, 4), 3, [random(3, 8)]), 0, 3)
    ops = kind(
        batch_of([BatchSpan(2, 0, (0,), image=image)]), TorchCache(torch.device("cpu"), torch.zeros(1, 2, 16, 1, 4))
    )
    ops.attend(*random(3, 2, 1, 4), 0, cases.style_of(4))
    ops.cross_attention(TorchRows(random(2, 4), ops.terms), 0, 1.0)
    assert seen == [False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()  # for the user's own models


def test_overlapping_suspensions_put_the_switch_back():
    first, second = without_cudnn_attention(), without_cudnn_attention()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
