"""A graph of experts and a recurrent layer follows each step's choices, adapters and slots, which it never saw."""

import pytest
import torch

from lorakit.backends.cuda.backend import CudaBackend
from lorakit.backends.cuda.buckets import Bucket
from lorakit.backends.cuda.graphs import Graphs, Variant
from lorakit.backends.protocol import CacheLayout, CacheSizes, ExpertsStyle, LoraPair, StateShape, Update
from lorakit.backends.recurrence import Convolution, DeltaNet, GatedNorm, Heads
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.batch import Batch, BatchSpan, StateSlots

PLAIN_SITE, CONVOLUTION_SITE, NORM_SITE, FIRST_EXPERT_SITE = range(4)
WIDTH = 8


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().half().float()


class Model:
    """Each token brings the delta net's inputs, and the router's logits."""

    def __init__(self, backend):
        convolution = Convolution(random(3 * WIDTH, 3), random(3 * WIDTH), CONVOLUTION_SITE)
        norm = GatedNorm(torch.ones(WIDTH), 1e-5, NORM_SITE)
        layer = DeltaNet(convolution, Heads(1, 1, WIDTH, WIDTH), torch.full((1,), 0.1), torch.zeros(1), norm)
        pairs = [
            tuple(backend.pack_matrix([random(outputs, WIDTH, seed=expert) / 2]) for outputs in (2 * WIDTH, WIDTH))
            for expert in range(3)
        ]
        self.backend = backend
        self.tables = [backend.pack_matrix([random(9, width)]) for width in (4 * WIDTH + 2, 3)]
        self.recurrence = backend.pack_recurrence(layer)
        self.experts = backend.pack_experts(pairs, ExpertsStyle(2, "silu"))
        layout = CacheLayout(state=StateShape(1, layer.state_floats))
        self.cache = backend.allocate_cache(layout, CacheSizes(1, state_slots=3))

    def layers(self, ops, batch):
        rows, logits = (ops.embed(table, batch.token_ids, PLAIN_SITE) for table in self.tables)
        return ops.experts(ops.recur(rows, 0, self.recurrence), logits, self.experts, FIRST_EXPERT_SITE, None, None)

    def batch(self, tokens, read, writes, updates):
        span = BatchSpan(
            len(tokens), 0, (), ((self.backend.pack_adapter(updates), 1.0),), state=StateSlots(read, writes)
        )
        return Batch(tokens, (span,), tuple(range(len(tokens))))


@pytest.fixture
def model(gpu, narrow):
    return Model(CudaBackend(gpu, narrow))


def test_replays_equal_the_reference(model, narrow):
    reference = Model(ReferenceBackend(torch.device("cpu"), torch.float32))
    graphs = Graphs(model.layers, model.cache, [Bucket(4)])
    lora = {FIRST_EXPERT_SITE + 3: Update(pairs=[LoraPair(random(2, WIDTH), random(WIDTH, 2), 0, 0.5)])}
    shift = {CONVOLUTION_SITE: Update(gain_and_shift=(torch.ones(3 * WIDTH), random(3 * WIDTH, seed=1)))}
    steps = [
        ((1, 2, 3), None, ((2, 1), (3, 0)), lora),
        ((4,), 1, ((1, 2),), {}),  # as after a rejected draft
        ((5, 6), 2, (), shift),
    ]
    with torch.inference_mode():
        graphs.capture(Variant(Bucket(4), adapted=True))
        for step in steps:
            batch = model.batch(*step)
            variant = graphs.choose(batch)
            assert (variant.bucket is None) == (step[3] is shift)  # which only torch applies
            got = graphs.run(batch, variant).float().cpu()
            batch = reference.batch(*step)
            expected = reference.layers(reference.backend.begin(batch, reference.cache), batch).values
            assert (got - expected).norm() < 4 * torch.finfo(narrow).eps * expected.norm()
