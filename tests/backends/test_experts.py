"""A mixture of experts in the compiled core, against the reference backend and against itself in other batches."""

import numpy as np
import pytest
import torch
from caches import allocate, in_both_groups
from narrow_weights import KINDS, random_weights

from lorakit.backends.protocol import CacheShape, ExpertsStyle, LoraPair, Replacement, Update
from lorakit.base.batch import Batch, BatchSpan, blocks_for

EXPERTS = 9
HIDDEN = 70
INNER = 37
SITE = 5
PLAIN = ExpertsStyle(3, "silu")


def random(*shape, seed=0, scale=1.0):
    """Exact in bfloat16, so that the float32 reference is the right answer for both types."""
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).bfloat16().float()


STYLES = {
    "plain": PLAIN,
    "one": ExpertsStyle(1, "silu", normalizes=False),
    "all": ExpertsStyle(EXPERTS, "gelu_tanh", scales=random(EXPERTS)),
    "biased": ExpertsStyle(2, "silu", choice_bias=random(EXPERTS, scale=0.1), is_interleaved=True),
    "sigmoid": ExpertsStyle(4, "silu", "sigmoid", choice_bias=random(EXPERTS, scale=0.3)),
    "raw_sigmoid": ExpertsStyle(4, "silu", "sigmoid", normalizes=False, clamp=(0.5, 1.2)),
    "clamped": ExpertsStyle(2, "silu", is_interleaved=True, clamp=(0.7, 1.702)),
}


def whole_matrix(backend, outputs, inputs, seed):
    return backend.pack_matrix([random(outputs, inputs, seed=seed, scale=0.2)], random(outputs, seed=seed + 1))


def pack_experts(backend, style=PLAIN, pack=whole_matrix):
    seeds = range(0, 4 * EXPERTS, 4)
    matrices = [(pack(backend, 2 * INNER, HIDDEN, seed), pack(backend, HIDDEN, INNER, seed + 2)) for seed in seeds]
    return backend.pack_experts(matrices, style)


def pair(rank, inputs, outputs, first, seed):
    return LoraPair(random(rank, inputs, seed=seed, scale=0.2), random(outputs, rank, seed=seed + 1), first, 0.25)


def pack_adapter(backend, rank, has_everything=False):
    """It leaves the last expert alone."""
    updates = {}
    for site in range(SITE, SITE + 2 * EXPERTS - 2, 2):
        seed = 100 * rank + site
        gate_up = Update(pairs=[pair(rank, HIDDEN, INNER, first, seed + first) for first in (0, INNER)])
        down = Update(pairs=[pair(rank, INNER, HIDDEN, 0, seed)])
        if has_everything:
            gate_up.gain_and_shift = random(2 * INNER, seed=seed), random(2 * INNER, seed=seed + 1)
            down.replacement = Replacement(torch.tensor([1, HIDDEN - 1]), random(2, INNER, seed=seed))
        updates |= {site: gate_up, site + 1: down}
    return backend.pack_adapter(updates)


def mixed_terms(backend):
    """For the base, three adapters and a blend."""
    low, high, full = pack_adapter(backend, 1), pack_adapter(backend, 19), pack_adapter(backend, 4, True)
    return [(), ((low, 1.0),), ((high, 1.0),), ((full, 1.0),), ((low, 0.5), (high, -2.0))]


def mix(backend, experts, values, logits, groups=None, shared=None, gate=None):
    """`groups` has a number of rows and their terms for each span."""
    groups = groups or [(len(values), ())]
    spans = tuple(BatchSpan(count, 0, (0,) * blocks_for(count), terms) for count, terms in groups)
    batch = Batch(tuple(range(len(values))), in_both_groups(spans), ())
    ops = backend.begin(batch, allocate(backend, CacheShape(1, 1, 2), 1))
    tables = [None if each is None else backend.pack_matrix([each]) for each in (values, logits, shared, gate)]
    rows = [None if table is None else ops.embed(table, batch.token_ids, 0) for table in tables]
    return ops.read(ops.experts(*rows[:2], experts, SITE, *rows[2:])).copy()


def assert_close(got, expected, tolerance=1e-5):
    assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("style", STYLES)
def test_each_style_of_routing_and_activation(cpu, reference, style):
    values, logits = random(21, HIDDEN), random(21, EXPERTS, seed=1, scale=2)
    logits[0] = 0  # of equals, the first
    got, expected = (mix(each, pack_experts(each, STYLES[style]), values, logits) for each in (cpu, reference))
    assert_close(got, expected)


@pytest.mark.parametrize("gate", [None, random(7, 1, scale=3)], ids=["plain", "gated"])
def test_a_shared_expert(cpu, reference, gate):
    values, logits, shared = random(7, HIDDEN), random(7, EXPERTS, seed=1), random(7, HIDDEN, seed=2, scale=5)
    got, expected = (mix(each, pack_experts(each), values, logits, None, shared, gate) for each in (cpu, reference))
    assert_close(got, expected)


def test_each_row_has_its_own_adapters(cpu, reference):
    def run(backend):
        groups = list(zip((2, 9, 14, 6, 5), mixed_terms(backend), strict=True))
        return mix(backend, pack_experts(backend), random(36, HIDDEN), random(36, EXPERTS, seed=1), groups)

    assert_close(run(cpu), run(reference))


def rounded_matrix(bits):
    return lambda backend, outputs, inputs, seed: backend.pack_rounded([random(outputs, inputs, seed=seed)], None, bits)


def narrow_matrix(backend, outputs, inputs, seed):
    """Its parts differ in kind, and so do the experts."""
    kinds = [KINDS[(seed // 4 + part) % len(KINDS)] for part in range(2)]
    sizes = (outputs - 21, 21)
    parts = [random_weights(kind, size, inputs, 32, seed) for kind, size in zip(kinds, sizes, strict=True)]
    return backend.pack_narrow(parts)


FORMATS = {"whole": whole_matrix, "int12": rounded_matrix(12), "int8": rounded_matrix(8), "narrow": narrow_matrix}


@pytest.mark.parametrize("name", FORMATS)
def test_in_any_format_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(cpu, reference, name):
    """One thread takes whole jobs, and three share theirs. One expert has rows enough for two jobs."""
    values, logits = random(300, HIDDEN), random(300, EXPERTS, seed=1)
    logits[:, 2] = 3
    wide = []

    def pack_and_keep(backend, outputs, inputs, seed):
        matrix = FORMATS[name](backend, outputs, inputs, seed)
        bias = random(outputs, seed=seed + 1) if name == "whole" else None
        wide.append(reference.pack_matrix([backend.unpack_matrix(matrix, 0, outputs)], bias))
        return matrix

    experts = pack_experts(cpu, pack=pack_and_keep)
    counts = (270, 1, 20, 4, 5)
    groups = list(zip(counts, mixed_terms(cpu), strict=True))
    whole = mix(cpu, experts, values, logits, groups)
    wide_experts = reference.pack_experts(list(zip(wide[::2], wide[1::2], strict=True)), PLAIN)
    expected = mix(reference, wide_experts, values, logits, list(zip(counts, mixed_terms(reference), strict=True)))
    assert_close(whole, expected, 5e-4)

    alone = type(cpu)(cpu.dtype, cpu.level, threads=1)
    assert np.array_equal(mix(alone, experts, values, logits, groups), whole)
    for first, (_, terms) in zip(np.cumsum((0, *counts)), groups, strict=False):
        own = slice(first, first + 1)
        assert np.array_equal(mix(cpu, experts, values[own], logits[own], [(1, terms)]), whole[own])


@pytest.mark.parametrize("style", ["plain", "biased", "sigmoid"])
def test_logits_that_are_not_numbers_spoil_only_their_rows(cpu, style):
    experts = pack_experts(cpu, STYLES[style])
    values, logits = random(6, HIDDEN), random(6, EXPERTS, seed=1)
    clean = mix(cpu, experts, values, logits)
    logits[0] = logits[1, 0] = logits[2, -1] = torch.nan
    logits[3] = -torch.inf
    logits[4, 2:] = torch.inf
    spoiled = mix(cpu, experts, values, logits)
    assert np.isnan(spoiled[:3]).all()
    assert np.array_equal(spoiled[5], clean[5])


@pytest.mark.parametrize("dtype", [torch.float32])
def test_what_does_not_fit_is_refused(cpu):
    gate_up, down = whole_matrix(cpu, 2 * INNER, HIDDEN, 0), whole_matrix(cpu, HIDDEN, INNER, 0)
    smaller = whole_matrix(cpu, 2, HIDDEN, 0), whole_matrix(cpu, HIDDEN, 1, 0)
    for matrices, style, message in [
        ([], PLAIN, "at most all"),
        ([(gate_up, down)] * 3, ExpertsStyle(0, "silu"), "at least one"),
        ([(gate_up, gate_up)] * 3, PLAIN, "two matrices do not match"),
        ([(gate_up, down), smaller, smaller], PLAIN, "differ in shape"),
        ([(gate_up, down)] * 3, STYLES["biased"], "a value for each expert"),
        ([(gate_up, down)] * 3, ExpertsStyle(1, "silu", clamp=(1.0, 0.0)), "must be positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.pack_experts(matrices, style)

    experts = pack_experts(cpu)
    values, logits = random(2, HIDDEN), random(2, EXPERTS)
    for arguments, message in [
        ((logits, logits), "rows do not match"),
        ((values, values), "a logit for each"),
        ((values, logits, None, logits), "shared expert does not match"),
        ((values, logits, None, values, logits), "one value for each row"),
        ((values, logits, None, None, logits[:, :1]), "needs a shared expert"),
    ]:
        with pytest.raises(ValueError, match=message):
            mix(cpu, experts, *arguments)
    for update in [
        Update(pairs=[pair(2, HIDDEN, HIDDEN, 0, 0)]),
        Update(pairs=[pair(2, INNER, HIDDEN, 1, 0)]),
        Update(pairs=[LoraPair(random(2, INNER), random(HIDDEN, 3), 0, 1.0)]),
        Update(replacement=Replacement(torch.tensor([HIDDEN]), random(1, INNER))),
        Update(gain_and_shift=(random(HIDDEN + 1), random(HIDDEN + 1))),
    ]:
        terms = ((cpu.pack_adapter({SITE + 2 * EXPERTS - 1: update}), 1.0),)
        with pytest.raises(ValueError, match="does not match the expert"):
            mix(cpu, experts, values, logits, [(2, terms)])
