"""The operations of a vision tower against torch, and attention on inputs that are hard for integers."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from lorakit.backends.protocol import CacheShape, Update

# Of the largest value. Rounding keys and values to bfloat16 would cost ten times as much.
INTEGER_ERROR = 5e-4


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def begin(cpu, inputs, terms=(), heads=1, size=2):
    return cpu.begin_encoder(inputs, terms, CacheShape(1, heads, size))


def attend(cpu, queries, keys, values):
    """Each is [tokens, heads, size]. Gives the result, and the exact one."""
    tokens, heads, size = queries.shape
    ops, rows = begin(cpu, torch.cat([queries, keys, values], dim=1).flatten(1), heads=heads, size=size)
    got = ops.read(ops.bidirectional_attention(rows, size**-0.5))
    exact = functional.scaled_dot_product_attention(
        *(each.double().transpose(0, 1) for each in (queries, keys, values))
    )
    return got.reshape(tokens, heads, size).copy(), exact.transpose(0, 1).numpy()


def tolerance(cpu):
    return 1e-5 if cpu.dtype == torch.float32 else INTEGER_ERROR


@pytest.mark.parametrize(
    ("tokens", "heads", "size"), [(1, 1, 1), (37, 2, 12), (64, 1, 64), (197, 3, 72), (130, 1, 511)]
)
def test_each_patch_sees_all_the_others(cpu, tokens, heads, size):
    queries, keys, values = random(3, tokens, heads, size)
    got, exact = attend(cpu, queries, keys, values)
    assert np.abs(got - exact).max() <= tolerance(cpu) * values.abs().max()


def one_channel(tokens, size):
    """Each integer is then as large as it can be, and every product has the same sign."""
    heads = torch.zeros(tokens, 1, size)
    heads[..., 5] = 3
    return heads


HARD_INPUTS = {
    "one channel": lambda q, k, v: [one_channel(200, 64)] * 3,
    "equal channels": lambda q, k, v: [torch.full_like(q, -1.0)] * 3,
    "zeros": lambda q, k, v: (q * (torch.arange(200) % 2)[:, None, None], k.index_fill(0, torch.arange(70), 0), v),
    "huge and tiny": lambda q, k, v: (q * 1e-20, k * 1e20, v * 1e25),
    "tiny and huge": lambda q, k, v: (q * 1e20, k * 1e-20, v * 1e-20),
    "a sink": lambda q, k, v: (q + 1, k.index_fill(0, torch.tensor(0), 1.2), v.index_fill(0, torch.tensor(0), 0)),
}


@pytest.mark.parametrize("case", HARD_INPUTS)
def test_attention_neither_overflows_nor_vanishes(cpu, case):
    got, exact = attend(cpu, *HARD_INPUTS[case](*random(3, 200, 1, 64)))
    assert np.abs(got - exact).max() <= 4 * tolerance(cpu) * np.abs(exact).max()


def test_values_that_are_all_zero_mix_to_zero(cpu):
    queries, keys = random(2, 70, 1, 16)
    got, _ = attend(cpu, queries, keys, torch.zeros_like(keys))
    assert not got.any()


def test_a_huge_value_that_nobody_attends_to_costs_the_others_nothing(cpu):
    queries, keys, values = random(3, 100, 1, 64)
    keys[7] = -10
    values[7] *= 1e6
    got, exact = attend(cpu, queries + 1, keys, values)
    assert np.abs(got - exact).max() <= 4 * tolerance(cpu) * np.abs(exact).max()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_what_is_not_finite_is_not_hidden_and_stays_in_its_head(cpu, part, poison):
    inputs = random(3, 70, 2, 16).abs()
    inputs[part, 9, 0, 3] = poison
    got, _ = attend(cpu, *inputs)
    assert not np.isfinite(got[9, 0]).all()
    assert np.isfinite(got[:, 1]).all()


@pytest.mark.parametrize("width", [1, 7, 16, 769])
@pytest.mark.parametrize("saved", ["nothing", "weight", "bias", "both"])
def test_layer_norm(cpu, width, saved):
    inputs = random(19, width) + 30
    weight, bias, new_weight, shift = random(4, width, seed=1)
    norm = cpu.pack_layer_norm(weight, bias, 0.01)
    update = Update()
    if saved in ("weight", "both"):
        update.norm = weight = new_weight
    if saved in ("bias", "both"):
        update.gain_and_shift = torch.ones(width), shift
        bias = bias + shift
    terms = () if saved == "nothing" else ((cpu.pack_adapter({3: update}), 1.0),)
    ops, rows = begin(cpu, inputs, terms)
    exact = functional.layer_norm(inputs.double(), (width,), weight.double(), bias.double(), 0.01)
    np.testing.assert_allclose(ops.read(ops.add_norm(rows, None, 1.0, norm, 3)), exact, atol=5e-5)


@pytest.mark.parametrize("name", ["gelu_tanh", "quick_gelu"])
def test_activations(cpu, name):
    inputs = random(19, 101) * 10.0 ** (torch.arange(101) % 4)
    ops, rows = begin(cpu, inputs)
    ops.activate(rows, cpu.pack_activation(name))
    wide = inputs.double()
    exact = functional.gelu(wide, approximate="tanh") if name == "gelu_tanh" else wide * (1.702 * wide).sigmoid()
    np.testing.assert_allclose(ops.read(rows), exact, rtol=2e-6, atol=1e-7)
