"""A few milliseconds of every operation, to catch a backend that this machine runs wrongly."""

import numpy as np
import torch

from lorakit.backends.protocol import AttentionStyle, Backend, CacheShape, Floats, LoraPair, Update
from lorakit.base.batch import Batch, BatchSpan

# Rows enough for a product to widen its weights ahead, and inputs enough for several such slabs.
_ROWS, _WIDTH, _DEEP_WIDTH, _HEAD_SIZE, _RANK = 40, 144, 300, 72, 5


def agrees(backend: Backend, trusted: Backend) -> bool:
    got, expected = _exercise(backend), _exercise(trusted)
    # A level may round its inputs to bfloat16. A broken one is off by about the size of the values.
    tolerance = 1e-4 if backend.dtype == torch.float32 else 5e-2
    return bool(np.abs(got - expected).max() <= tolerance * np.abs(expected).max())


def _exercise(backend: Backend) -> Floats:
    generator = torch.Generator().manual_seed(0)

    def random(outputs: int, inputs: int) -> torch.Tensor:
        return torch.randn(outputs, inputs, generator=generator, device="cpu").div(inputs**0.5)

    adapter = backend.pack_adapter({0: Update(pairs=[LoraPair(random(_RANK, _WIDTH), random(_WIDTH, _RANK), 3, 0.5)])})
    spans = (BatchSpan(_ROWS - 1, 0, (2, 0, 3), ((adapter, 1.0),)), BatchSpan(1, 0, (1,)))
    batch = Batch(tuple(range(_ROWS)), spans, (4, _ROWS - 2, _ROWS - 1))
    ops = backend.begin(batch, backend.allocate_cache(CacheShape(1, 1, _HEAD_SIZE), 4))
    norm = backend.pack_norm(torch.ones(_WIDTH), 1e-5)
    frequencies = random(1, _HEAD_SIZE // 2)[0]
    style = AttentionStyle(frequencies, frequencies, amplitude=1.0, scale=_HEAD_SIZE**-0.5, window=17, cap=5.0)
    hidden = ops.embed(backend.pack_matrix([random(_ROWS, _WIDTH)]), batch.token_ids, 1)
    rows = ops.linear(ops.add_norm(hidden, None, 1.0, norm, 2), backend.pack_matrix([random(2 * _WIDTH, _WIDTH)]), 0)
    rows = ops.add_norm(hidden, ops.attention(rows, 0, backend.pack_attention(style)), 1.0, norm, 2)
    rows = ops.linear(ops.select(rows, batch.logit_rows), backend.pack_matrix([random(2 * _DEEP_WIDTH, _WIDTH)]), 3)
    rows = ops.gated_activation(rows, backend.pack_activation("silu"))
    return ops.read(ops.linear(rows, backend.pack_matrix([random(_WIDTH, _DEEP_WIDTH)]), 4))
