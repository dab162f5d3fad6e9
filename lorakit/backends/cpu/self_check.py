"""A few milliseconds of every operation, to catch a backend that this machine runs wrongly."""

import numpy as np
import torch

from lorakit.backends.protocol import (
    AttentionStyle,
    Backend,
    CacheShape,
    Floats,
    LoraPair,
    Matrix,
    Quantizing,
    Update,
)
from lorakit.base.batch import Batch, BatchSpan

# Rows enough for a product to widen its weights ahead, and inputs enough for several runs.
_ROWS = 40
_WIDTH = 144
_DEEP_WIDTH = 300
_HEAD_SIZE = 72
_RANK = 5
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
    prompt = BatchSpan(_ROWS - 1, 0, blocks=(2, 0, 3), terms=((adapter, 1.0),))
    single_token = BatchSpan(1, 0, blocks=(1,))
    batch = Batch(tuple(range(_ROWS)), (prompt, single_token), logit_rows=(4, _ROWS - 2, _ROWS - 1))
    cache = backend.allocate_cache(CacheShape(1, 1, _HEAD_SIZE), 4)
    norm = backend.pack_norm(torch.ones(_WIDTH), 1e-5)
    frequencies = random(1, _HEAD_SIZE // 2)[0]
    style = AttentionStyle(frequencies, frequencies, 1.0, scale=_HEAD_SIZE**-0.5, window=17, cap=5.0)

    ops = backend.begin(batch, cache)
    hidden = ops.embed(matrix(_ROWS, _WIDTH), batch.token_ids, _PLAIN_SITE)
    rows = ops.add_norm(hidden, None, 1.0, norm, _PLAIN_SITE)
    rows = ops.linear(rows, matrix(2 * _WIDTH, _WIDTH, bits=12), _ADAPTED_SITE)
    rows = ops.attention(rows, 0, backend.pack_attention(style))
    rows = ops.add_norm(hidden, rows, 1.0, norm, _PLAIN_SITE)
    rows = ops.select(rows, batch.logit_rows)
    rows = ops.linear(rows, matrix(2 * _DEEP_WIDTH, _WIDTH, bits=8), _PLAIN_SITE)
    rows = ops.gated_activation(rows, backend.pack_activation("silu"))
    rows = ops.linear(rows, matrix(_WIDTH, _DEEP_WIDTH, bits=12), _PLAIN_SITE)
    return ops.read(rows)
