"""No argument can crash the process: the core refuses it, or computes within bounds."""

import gc
import random
from contextlib import suppress

import numpy as np
import pytest


def ones(*shape):
    return np.ones(shape, np.float32)


class Setup:
    """A valid pass of three rows, with two query heads and one key/value head of size 4."""

    def __init__(self, core, level="portable"):
        self.core = core
        self.workspace = core.Workspace(level, 2)
        self.cache = core.Cache(1, 1, 4, 2, core.CacheFormat.float32)
        self.silu = core.Activation.silu
        self.rope = self.style([1.0, 0.1])
        self.ops = self.begin((3, 0, [1], None))
        self.rows = self.ops.embed(self.matrix(5, 16), [0, 1, 4], 9)

    def style(self, frequencies, window=0):
        return self.core.AttentionStyle(frequencies, frequencies, [0] * len(frequencies), 1.0, 1.0, window, 0.0)

    def adapter(self, pairs=(), replacement=None, gain=(), norm=()):
        return self.core.Adapter([(0, pairs, replacement, gain, gain, norm)])

    def begin(self, *spans):
        full = [
            (rows, position, blocks, [(adapter, 1.0)] if adapter else [], False, [], None, blocks, False)
            for rows, position, blocks, adapter in spans
        ]
        return self.core.Pass(self.workspace, self.cache, full, self.cache)

    def adapted(self, **update):
        ops = self.begin((1, 0, [0], self.adapter(**update)))
        return ops, ops.embed(self.matrix(1, 16), [0], 9)

    def matrix(self, outputs, inputs, bits=None):
        return self.core.Matrix(self.core.Arena(64), [ones(outputs, inputs)], [], bits)

    def with_adapter(self, *pairs, **update):
        ops, rows = self.adapted(pairs=pairs, **update)
        return ops.linear(rows, self.matrix(8, 16), 0)

    def attend_without_first_block(self, window):
        ops = self.core.Pass(self.workspace, None, [(1, 16, [], [], False, [], None, [-1, 0], False)], self.cache)
        return ops.attention(ops.embed(self.matrix(1, 16), [0], 9), 0, self.style([1.0], window))

    def with_norm(self, weight):
        ops, rows = self.adapted(norm=weight)
        return ops.add_norm(rows, None, 1.0, self.core.Norm([1.0] * 16, 0.1), 0)


MISTAKES = {
    "cannot run the level": lambda s: s.core.Workspace("mmx", 1),
    "thread count": lambda s: s.core.Workspace("portable", 0),
    "must be positive": lambda s: s.core.Cache(1, -1, 4, 2, s.core.CacheFormat.float32),
    "too large": lambda s: s.core.Cache(2**30, 2**30, 2**30, 2**30, s.core.CacheFormat.float32),
    "at least one part": lambda s: s.core.Matrix(s.core.Arena(1), [], []),
    "cannot be empty": lambda s: s.matrix(0, 4),
    "must be float32": lambda s: s.core.Matrix(s.core.Arena(1), [np.ones((2, 2), np.int8)], []),
    "differ in inputs": lambda s: s.core.Matrix(s.core.Arena(1), [ones(2, 2), ones(2, 3)], []),
    "bias does not match": lambda s: s.core.Matrix(s.core.Arena(1), [ones(2, 2)], [1.0]),
    "8 or 12 bits": lambda s: s.core.Matrix(s.core.Arena(1), [ones(2, 2)], [], 4),
    "at least one span": lambda s: s.begin(),
    "needs rows": lambda s: s.begin((1, -1, [0], None)),
    "past its blocks": lambda s: s.begin((2, 2**63 - 1, [0], None)),
    "block is outside": lambda s: s.begin((1, 0, [2], None)),
    "inside the window is gone": lambda s: s.attend_without_first_block(window=2),
    "one sink for each": lambda s: s.ops.attention(s.rows, 0, s.rope, s.core.Sinks([0.0])),
    "one index for each": lambda s: s.ops.shared_attention(s.rows, [0], 0, s.rope),
    "row does not exist": lambda s: s.ops.shared_attention(s.rows, [0, 1, 3], 0, s.rope),
    "columns run past": lambda s: s.ops.columns(s.rows, [(0, 4), (15, 2)]),
    "gates do not match": lambda s: s.ops.gate(s.rows, s.ops.columns(s.rows, [(0, 3)]), s.silu),
    "the update does not": lambda s: s.ops.add(s.rows, s.ops.select(s.rows, [0]), 1.0),
    "one token for each row": lambda s: s.ops.embed(s.matrix(5, 16), [0], 9),
    "outside the table": lambda s: s.ops.embed(s.matrix(5, 16), [0, 1, 5], 9),
    "do not match the matrix": lambda s: s.ops.linear(s.rows, s.matrix(4, 15), 0),
    "norm does not match": lambda s: s.ops.add_norm(s.rows, None, 1.0, s.core.Norm([1.0], 0.1), 0),
    "update does not match": lambda s: s.ops.add_norm(
        s.rows, s.ops.select(s.rows, [0]), 1.0, s.core.Norm([1.0] * 16, 0.1), 0
    ),
    "layer is outside": lambda s: s.ops.attention(s.rows, 1, s.rope),
    "every row": lambda s: s.ops.attention(s.ops.select(s.rows, [0]), 0, s.rope),
    "match the heads": lambda s: s.ops.attention(s.ops.gated_activation(s.rows, s.silu), 0, s.rope),
    "RoPE does not match": lambda s: s.ops.attention(s.rows, 0, s.style([1.0] * 3)),
    "gate and an up": lambda s: s.ops.gated_activation(s.ops.embed(s.matrix(1, 3), [0, 0, 0], 9), s.silu),
    "does not exist": lambda s: s.ops.select(s.rows, [3]),
    "another workspace": lambda s: Setup(s.core).ops.gated_activation(s.rows, s.silu),
    "matrix at its site": lambda s: s.with_adapter(gain=[1.0] * 9),
    "match the matrix at its": lambda s: s.with_adapter(replacement=([0], ones(1, 15), [])),
    "ascending order": lambda s: s.adapter(replacement=([3, 3], ones(2, 16), [])),
    "norm at its site": lambda s: s.with_norm([1.0] * 15),
    "heads run past": lambda s: s.ops.normalize(s.rows, s.core.Norm([1.0] * 4, 0.1), 0, 3, 2),
    "cannot be negative": lambda s: s.ops.attention(s.rows, 0, s.style([1.0], -1)),
    "outside the matrix": lambda s: s.matrix(4, 4).unpack(2, 3),
    "differ in rank": lambda s: s.with_adapter((ones(2, 16), ones(8, 3), 0, 1.0)),
    "must not overlap": lambda s: s.with_adapter((ones(2, 16), ones(8, 2), -1, 1.0)),
    "does not match the matrix at": lambda s: s.with_adapter((ones(2, 16), ones(8, 2), 1, 1.0)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused(compiled, message):
    setup = Setup(compiled)
    with pytest.raises(ValueError, match=message):
        MISTAKES[message](setup)
    assert np.array_equal(setup.ops.read(setup.rows), ones(3, 16))


def test_none_is_refused_wherever_an_object_is_needed(compiled):
    setup = Setup(compiled)
    for call in (
        lambda: compiled.Pass(None, setup.cache, [(1, 0, [0], [], False)]),
        lambda: compiled.Pass(setup.workspace, None, [(1, 0, [0], [], False)]),
        lambda: compiled.Matrix(compiled.Arena(1), [None], []),
        lambda: setup.adapter([(None, None, 0, 1.0)]),
        lambda: compiled.Pass(setup.workspace, setup.cache, [(1, 0, [0], [(None, 1.0)], False)]),
        lambda: setup.ops.linear(setup.rows, None, 0),
        lambda: setup.ops.add_norm(setup.rows, None, 1.0, None, 0),
        lambda: setup.ops.attention(setup.rows, 0, None),
        lambda: setup.ops.read(None),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()


def test_queued_work_keeps_its_arguments_alive(compiled):
    setup = Setup(compiled)
    ops, rows = setup.ops, setup.ops.attention(setup.ops.linear(setup.rows, setup.matrix(16, 16), 0), 0, setup.rope)
    del setup
    gc.collect()
    np.testing.assert_allclose(ops.read(rows), 16 * ones(3, 8), rtol=1e-6)


def test_random_calls_are_refused_or_computed(compiled, level):
    generator, computed = random.Random(0), 0
    for _ in range(300):
        setup = Setup(compiled, level)
        with suppress(ValueError):
            computed += random_pass(setup, generator)
    assert computed > 200


def random_pass(setup, generator):
    def size():
        return generator.choice([1, 3, 8, 12, 16, 16, 16, 17])

    pairs = [(ones(3, size()), ones(size(), 3), generator.choice([0, 0, 5]), 1.0)]
    replacement = generator.choice([None, ([0, size()], ones(2, size()), [])])
    adapter = setup.adapter(pairs, replacement, generator.choice([[], [1.0] * size()]), [1.0] * size())
    count = size()
    bits = generator.choice([None, 8, 12])
    ops = setup.begin((count, size() - 1, [generator.randrange(2), generator.randrange(-1, 3)], adapter))
    known, computed = [setup.rows, ops.embed(setup.matrix(2, 16), [1] * count, 9)], 0
    calls = [
        lambda rows: ops.linear(rows, setup.matrix(size(), size(), bits), generator.randrange(2)),
        lambda rows: ops.add_norm(rows, generator.choice(known), 1.0, setup.core.Norm([1.0] * size(), 0.1), 0),
        lambda rows: ops.attention(rows, generator.randrange(-1, 2), setup.rope),
        lambda rows: ops.select(rows, [size() - 2 for _ in range(generator.randrange(3))]),
        lambda rows: ops.gated_activation(rows, setup.silu),
        lambda rows: ops.shared_attention(rows, [size() - 2] * count, 0, setup.style([1.0], size() - 1)),
        lambda rows: ops.columns(rows, [(size() - 2, size())]),
        lambda rows: ops.gate(rows, generator.choice(known), setup.silu) or rows,
        lambda rows: ops.embed(setup.matrix(size(), size()), [size() - 2] * count, generator.randrange(2)),
        lambda rows: ops.normalize(rows, setup.core.Norm([1.0] * size(), 0.1), 0, size() - 2, 1) or rows,
    ]
    for _ in range(12):
        with suppress(ValueError):
            known.append(generator.choice(calls)(generator.choice(known)))
            computed += 1
    ops.read(generator.choice(known))
    return computed
