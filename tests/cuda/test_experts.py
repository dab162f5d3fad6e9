"""Mixtures of experts on the CUDA pass against the reference pass. On a GPU they have published sizes too."""

import pytest
import torch
from narrow_weights import KINDS, random_weights

from lorakit.backends.cuda.backend import CudaBackend
from lorakit.backends.protocol import CacheLayout, CacheSizes, ExpertsStyle, LoraPair, Replacement, Update
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.batch import Batch, BatchSpan

FIRST_SITE, PLAIN_SITE = 5, 0
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take minutes")


def random(*shape, seed=0, scale=1.0):
    """Exact in both narrow types."""
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).bfloat16().half().float()


def whole(outputs, inputs, seed):
    return [random(outputs, inputs, seed=seed, scale=inputs**-0.5)]


def quantised(kind, group_size):
    def parts(outputs, inputs, seed):
        """Two halves, as a gate and an up are stored."""
        halves = [random_weights(kind, outputs // 2, inputs, group_size, 2 * seed + half) for half in range(2)]
        for half in halves:
            half.scales.mul_(inputs**-0.5)
        return halves

    return parts


def adapter(experts, hidden, inner, rank):
    def pair(inputs, first, outputs, seed):
        down = random(rank, inputs, seed=seed, scale=inputs**-0.5)
        return LoraPair(down, random(outputs, rank, seed=seed + 1, scale=rank**-0.5), first, 0.7)

    updates = {}
    for expert in experts:
        site = FIRST_SITE + 2 * expert
        updates[site] = Update(pairs=[pair(hidden, first, inner, site + first) for first in (0, inner)])
        updates[site + 1] = Update(pairs=[pair(inner, 0, hidden, site + 1)])
    return updates


@pytest.fixture
def compare(gpu, narrow):
    """A group is a span's rows and its weighted updates. `shares` is 1 for a shared expert, and 2 with its gate."""

    def both(style, count, hidden, inner, groups, parts_of=whole, has_bias=False, shares=0):
        rows = sum(size for size, _ in groups)
        shapes = (2 * inner, hidden), (hidden, inner)
        weights = [
            [parts_of(*shape, 2 * expert + index) for index, shape in enumerate(shapes)] for expert in range(count)
        ]

        def run(backend):
            def pack(parts, expert):
                bias = random(sum(part.shape[0] for part in parts), seed=expert) if has_bias else None
                is_whole = all(isinstance(part, torch.Tensor) for part in parts)
                return (backend.pack_matrix if is_whole else backend.pack_narrow)(parts, bias)

            def given(width, seed):
                return ops.embed(backend.pack_matrix([random(rows, width, seed=seed)]), batch.token_ids, PLAIN_SITE)

            matrices = [tuple(pack(parts, expert) for parts in pair) for expert, pair in enumerate(weights)]
            spans = [
                BatchSpan(size, 0, (), tuple((backend.pack_adapter(updates), weight) for updates, weight in blend))
                for size, blend in groups
            ]
            batch = Batch(tuple(range(rows)), tuple(spans), ())
            ops = backend.begin(batch, backend.allocate_cache(CacheLayout(), CacheSizes(1)))
            shared = given(hidden, 3) if shares else None
            shared_gate = given(1, 4) if shares == 2 else None
            experts = backend.pack_experts(matrices, style)
            mixed = ops.experts(given(hidden, 1), given(count, 2), experts, FIRST_SITE, shared, shared_gate)
            return torch.from_numpy(ops.read(mixed))

        got, expected = run(CudaBackend(gpu, narrow)), run(ReferenceBackend(gpu.device, torch.float32))
        errors = (got - expected).norm(dim=1) / expected.norm(dim=1) / torch.finfo(narrow).eps
        assert errors.max() < 3, f"each row's error, in units of the last place: {errors.round().tolist()}"

    return both


def test_rows_with_different_adapters_share_an_expert(compare):
    first, second = adapter([0, 1, 2], 40, 24, rank=3), adapter([1, 3], 40, 24, rank=18)
    second[FIRST_SITE + 3].gain_and_shift = 1 + random(40, scale=0.3), random(40, seed=1)
    groups = [(2, [(first, 1.0)]), (1, []), (2, [(first, 0.5), (second, -1.5)]), (1, [(second, 1.0)]), (1, [({}, 1.0)])]
    compare(ExpertsStyle(2, "silu"), 5, 40, 24, groups, shares=2)


@pytest.mark.parametrize("rows", [1, 40, 150])
def test_an_expert_takes_any_number_of_rows(compare, rows):
    style = ExpertsStyle(2, "gelu_tanh", "sigmoid", choice_bias=torch.tensor([9.0, 0, 0.1, -9]), scales=random(4) + 3)
    compare(style, 4, 136, 20, [(rows, [])], shares=1)


def test_interleaved_and_clamped_experts_with_biases(compare):
    style = ExpertsStyle(2, "silu", is_interleaved=True, clamp=(1.0, 1.702))
    compare(style, 3, 40, 20, [(4, [])], quantised("codebook", 32), has_bias=True)


@pytest.mark.parametrize("kind", KINDS)
def test_quantised_experts_stay_narrow(compare, kind):
    compare(ExpertsStyle(1, "silu", normalizes=False), 2, 136, 16, [(4, [])], quantised(kind, 16))


def test_experts_may_differ_in_their_layout(compare):
    def parts_of(outputs, inputs, seed):
        return (whole, quantised("affine4", 8), quantised("ordered8", 16))[seed // 2](outputs, inputs, seed)

    compare(ExpertsStyle(2, "silu"), 3, 40, 16, [(4, [])], parts_of, has_bias=True)


def test_a_saved_expert_runs_in_torch(compare):
    saved = {FIRST_SITE + 1: Update(Replacement(torch.arange(40), *whole(40, 16, 99)))}
    compare(ExpertsStyle(2, "silu"), 2, 40, 16, [(2, [(saved, 1.0)]), (1, [])], shares=2)


@on_a_gpu
@pytest.mark.parametrize("rows", [9, 700])
@pytest.mark.parametrize("model", ["granite", "qwen3", "gpt-oss"])
def test_published_sizes(compare, model, rows):
    style, *sizes = {
        "granite": (ExpertsStyle(8, "silu"), 32, 1024, 512),
        "qwen3": (ExpertsStyle(8, "silu"), 24, 2048, 768),  # with fewer experts, as is the next
        "gpt-oss": (ExpertsStyle(4, "silu", is_interleaved=True, clamp=(7.0, 1.702)), 6, 2880, 2880),
    }[model]
    count, hidden, inner = sizes
    first, second = (adapter(range(count), hidden, inner, rank) for rank in (16, 5))
    groups = [(rows - 6, [(first, 1.0)]), (2, []), (4, [(first, 0.5), (second, -1.0)])]
    is_mxfp4 = model == "gpt-oss"
    compare(style, *sizes, groups, quantised("codebook", 32) if is_mxfp4 else whole, has_bias=is_mxfp4)
