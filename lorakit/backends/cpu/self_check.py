"""A few milliseconds of every operation, to catch a backend that this machine runs wrongly."""

from typing import Any

import numpy as np
import torch

from lorakit.backends.narrow import AffineWeights, CodebookWeights, Float8Weights, Weights
from lorakit.backends.protocol import (
    AttentionStyle,
    Backend,
    CacheLayout,
    CacheShape,
    CacheSizes,
    Floats,
    LoraPair,
    Matrix,
    Quantizing,
    StateShape,
    Update,
)
from lorakit.backends.recurrence import Convolution, DeltaNet, GatedNorm, Heads
from lorakit.base.batch import Batch, BatchSpan, StateSlots

# Rows enough for a product to widen its weights ahead, and inputs enough for several runs.
_ROWS = 40
_WIDTH = 144
_DEEP_WIDTH = 300
_HEAD_SIZE = 72
_WINDOW = 17
_SCAN_HEADS = Heads(count=1, key_heads=1, key_size=4, value_size=67)  # whose rows are _WIDTH wide
_RANK = 5
_NARROW_OUTPUTS = 16
_GROUP_SIZE = 64
_ADAPTED_SITE = 0
_PLAIN_SITE = 1


def agrees(backend: Backend, trusted: Backend) -> bool:
    got = _exercise(backend)
    expected = _exercise(trusted)
    # Levels may round differently. A broken one is off by about the size of the values.
    tolerance = 1e-4 if backend.dtype == torch.float32 else 5e-2
    return bool(np.abs(got - expected).max() <= tolerance * np.abs(expected).max())


def _exercise(backend: Backend) -> Floats:
    generator = torch.Generator().manual_seed(0)

    def random(outputs: int, inputs: int) -> torch.Tensor:
        return torch.randn(outputs, inputs, generator=generator, device="cpu").div(inputs**0.5)

    def matrix(outputs: int, inputs: int, bits: int | None = None) -> Matrix:
        parts = [random(outputs, inputs)]
        if bits and backend.dtype != torch.float32 and isinstance(backend, Quantizing):
            return backend.pack_rounded(parts, None, bits)
        return backend.pack_matrix(parts)

    pair = LoraPair(random(_RANK, _WIDTH), random(_WIDTH, _RANK), first_output=3, scale=0.5)
    adapter = backend.pack_adapter({_ADAPTED_SITE: Update(pairs=[pair])})
    prompt = BatchSpan(
        _ROWS - 1, 0, (), window_blocks=(2, 0, 3), terms=((adapter, 1.0),), state=StateSlots(None, ((9, 0),))
    )
    single_token = BatchSpan(1, 0, (), window_blocks=(1,), state=StateSlots(None, ()))
    batch = Batch(tuple(range(_ROWS)), (prompt, single_token), logit_rows=(4, _ROWS - 2, _ROWS - 1))
    delta_net = _delta_net(generator)
    state = StateShape(1, delta_net.state_floats)
    layout = CacheLayout(windowed=CacheShape(1, 1, _HEAD_SIZE), window=_WINDOW, state=state)
    cache = backend.allocate_cache(layout, CacheSizes(0, window_blocks=4, state_slots=1))
    norm = backend.pack_norm(torch.ones(_WIDTH), 1e-5)
    frequencies = random(1, _HEAD_SIZE // 2)[0]
    style = AttentionStyle(frequencies, frequencies, 1.0, scale=_HEAD_SIZE**-0.5, window=_WINDOW, cap=5.0)

    ops = backend.begin(batch, cache)
    hidden = ops.embed(matrix(_ROWS, _WIDTH), batch.token_ids, _PLAIN_SITE)
    rows = ops.add_norm(hidden, None, 1.0, norm, _PLAIN_SITE)
    rows = ops.linear(rows, matrix(2 * _WIDTH, _WIDTH, bits=12), _ADAPTED_SITE)
    rows = ops.attention(rows, 0, backend.pack_attention(style))
    rows = ops.add_norm(hidden, rows, 1.0, norm, _PLAIN_SITE)
    scanned = ops.select(ops.recur(rows, 0, backend.pack_recurrence(delta_net)), batch.logit_rows)
    rows = ops.select(rows, batch.logit_rows)
    rows = ops.linear(rows, matrix(2 * _DEEP_WIDTH, _WIDTH, bits=8), _PLAIN_SITE)
    rows = ops.gated_activation(rows, backend.pack_activation("silu"))
    rows = ops.linear(rows, matrix(_WIDTH, _DEEP_WIDTH, bits=12), _PLAIN_SITE)
    narrow_rows = ops.linear(rows, backend.pack_narrow(_narrow_parts(generator)), _PLAIN_SITE)
    return np.concatenate([ops.read(rows), ops.read(narrow_rows), ops.read(scanned)], axis=1)


def _delta_net(generator: torch.Generator) -> DeltaNet:
    def random(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    heads = _SCAN_HEADS
    channels = 2 * heads.key_width + heads.value_width
    convolution = Convolution(random(channels, 4), random(channels), _PLAIN_SITE)
    norm = GatedNorm(random(heads.value_size) / 4, 1e-5, _PLAIN_SITE)
    return DeltaNet(convolution, heads, rates=random(heads.count), step_bias=random(heads.count), norm=norm)


def _narrow_parts(generator: torch.Generator) -> list[Weights]:
    """One in each layout, with outputs about as large as their inputs."""
    groups = -(-_WIDTH // _GROUP_SIZE)

    def codes(width: int, end: int = 256) -> torch.Tensor:
        return torch.randint(end, (_NARROW_OUTPUTS, width), generator=generator, dtype=torch.uint8, device="cpu")

    def common(usual_level: float) -> dict[str, Any]:
        scales = (codes(groups) + 128.0).float() / (256 * usual_level * _WIDTH**0.5)
        return {"inputs": _WIDTH, "group_size": _GROUP_SIZE, "scales": scales}

    values = torch.linspace(-1, 1, 16, dtype=torch.float32, device="cpu")
    return [
        CodebookWeights(codes=codes(_WIDTH // 2), values=values, **common(0.6)),
        AffineWeights(bits=4, codes=codes(_WIDTH // 2), zeros=codes(groups, 16), **common(6)),
        AffineWeights(bits=8, codes=codes(_WIDTH), zeros=codes(groups), **common(100)),
        Float8Weights(codes=codes(_WIDTH) & 0xFE, **common(100)),  # which leaves out NaN
    ]
