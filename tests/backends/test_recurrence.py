"""The recurrent operation, compiled and in chunks, against the reference backend's plain loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lorakit.backends.protocol import CacheLayout, CacheSizes, StateShape, Update
from lorakit.backends.recurrence import Convolution, DeltaNet, GatedNorm, Heads, Mamba2, ShortConvolution
from lorakit.backends.torch.reference import ReferenceBackend
from lorakit.base.batch import Batch, BatchSpan, StateSlots

CONVOLUTION_SITE, NORM_SITE, PLAIN_SITE = range(3)
SLOTS = 8


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def convolution(channels, taps):
    return Convolution(random(channels, taps, seed=1) / 2, random(channels, seed=2) / 4, CONVOLUTION_SITE)


def scan_parts(heads, taps, norm_size):
    rates = torch.logspace(-2, 1, heads.count)  # from a long memory to none
    norm = GatedNorm(1 + random(norm_size, seed=3) / 4, 1e-5, NORM_SITE)
    return convolution(2 * heads.key_width + heads.value_width, taps), heads, rates, random(heads.count), norm


def delta_net(heads, taps=4):
    layer = DeltaNet(*scan_parts(heads, taps, heads.value_size))
    return layer, layer.convolution.channels + heads.value_width + 2 * heads.count


def mamba2(heads, taps=4):
    layer = Mamba2(*scan_parts(heads, taps, heads.value_width), random(heads.count, seed=4), (0.1, 2.0))
    return layer, layer.convolution.channels + heads.value_width + heads.count


# Each is a layer and the width of its rows.
LAYERS = {
    "convolution": (ShortConvolution(convolution(301, 7)), 3 * 301),
    "convolution without a past": (ShortConvolution(convolution(5, 1)), 3 * 5),
    "delta net": delta_net(Heads(6, 2, 13, 83), taps=2),
    "delta net of real size": delta_net(Heads(2, 1, 128, 128)),
    "mamba": mamba2(Heads(4, 2, 9, 7), taps=3),
    "mamba of real size": mamba2(Heads(3, 1, 128, 64)),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]


@pytest.fixture
def dtype():
    """The operation is the same for every type of weights."""
    return torch.float32


class Machine:
    """A backend with one layer, and a state that it keeps from one step to the next."""

    def __init__(self, backend, layer):
        recurrence, self.width = layer
        self.backend = backend
        self.packed = backend.pack_recurrence(recurrence)
        layout = CacheLayout(state=StateShape(2, recurrence.state_floats))
        self.cache = backend.allocate_cache(layout, CacheSizes(1, state_slots=SLOTS))
        # Slots come dirty.
        self.step((torch.full((1, self.width), torch.nan), None, [(1, slot) for slot in range(SLOTS)]))

    def step(self, *spans, terms=(), layer=1):
        """Each span is its rows, the slot to read and its writes. `terms` are the first span's."""
        plans = [BatchSpan(len(rows), 0, (), state=StateSlots(read, tuple(writes))) for rows, read, writes in spans]
        plans[0] = replace(plans[0], terms=terms)
        values = torch.cat([rows for rows, _, _ in spans])
        batch = Batch(tuple(range(len(values))), tuple(plans), ())
        ops = self.backend.begin(batch, self.cache)
        rows = ops.embed(self.backend.pack_matrix([values]), batch.token_ids, PLAIN_SITE)
        return ops.read(ops.recur(rows, layer, self.packed)).copy()


def history(backend, layer):
    """Prompts, drafts and single tokens side by side, and then a step from every state that those left."""
    machine = Machine(backend, layer)
    recurrence, width = layer
    channels = recurrence.convolution.channels
    updates = {CONVOLUTION_SITE: Update(gain_and_shift=(torch.ones(channels), random(channels)))}
    if not isinstance(recurrence, ShortConvolution):
        updates[NORM_SITE] = Update(norm=random(len(recurrence.norm.weight), seed=5))
    terms = ((backend.pack_adapter(updates), 1.0),)
    prompt, short, draft = random(170, width).split([150, 15, 5])
    first = machine.step((short, None, [(15, 2)]), (prompt, None, [(16, 0), (150, 1)]), terms=terms)
    second = machine.step(
        (draft[:3], 0, [(1, 3), (2, 4), (3, 5)]),
        (draft[:2], 0, [(2, 6), (2, 7)]),
        (draft[3:4], 1, [(1, 1)]),
        (draft[4:], 2, [(1, 2)]),
        (draft[:1], None, []),
    )
    third = machine.step(*[(short[:2], slot, []) for slot in range(SLOTS)])
    return np.concatenate([first, second, third])


def assert_close(got, expected):
    assert np.abs(got - expected).max() <= 2e-5 * np.abs(expected).max()


def test_the_core_equals_the_reference(cpu, reference, layer):
    assert_close(history(cpu, layer), history(reference, layer))


def test_chunks_equal_the_reference(reference, layer):
    batched = ReferenceBackend(torch.device("cpu"), torch.float32)
    batched.profile = replace(batched.profile, batches_operations=True)
    assert_close(history(batched, layer), history(reference, layer))


def test_no_bit_depends_on_cuts_neighbours_or_threads(cpu, layer):
    rows = random(60, layer[1])
    whole = Machine(type(cpu)(cpu.dtype, cpu.level, threads=1), layer).step((rows, None, []))
    machine = Machine(cpu, layer)
    neighbour = (torch.full_like(rows[:3], torch.nan), None, [(3, 7)])
    parts = [
        machine.step((rows[:1], None, [(1, 0)])),
        machine.step(neighbour, (rows[1:40], 0, [(2, 1), (39, 0)]))[3:5],
        machine.step((rows[3:41], 1, [(38, 1)]), neighbour)[:38],  # as after a rejected draft
        machine.step((rows[41:], 1, [])),
    ]
    assert np.array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(SLOTS, [])], "outside the state"),
        ([(-1, [])], "outside the state"),
        ([(None, [(2, SLOTS)])], "outside the state"),
        ([(None, [(0, 1)])], "within its span"),
        ([(None, [(3, 1)])], "within its span"),
        ([(None, [(2, 1), (1, 2)])], "in order"),
        ([(None, [(2, 1)]), (None, [(2, 1)])], "write the same slot"),
        ([(1, []), (None, [(2, 1)])], "that another writes"),
    ],
)
def test_the_core_checks_slots(cpu, spans, message):
    machine = Machine(cpu, LAYERS["mamba"])
    with pytest.raises(ValueError, match=message):
        machine.step(*[(random(2, machine.width), read, writes) for read, writes in spans])


def test_the_core_checks_sizes(cpu):
    recurrence, width = LAYERS["mamba"]
    machine = Machine(cpu, LAYERS["mamba"])
    span = (random(2, width), None, [])
    with pytest.raises(ValueError, match="layer is outside"):
        machine.step(span, layer=2)
    with pytest.raises(ValueError, match="rows do not match"):
        machine.step((random(2, width + 1), None, []))
    for site in (CONVOLUTION_SITE, NORM_SITE):
        with pytest.raises(ValueError, match="adapter does not match"):
            machine.step(span, terms=((cpu.pack_adapter({site: Update(norm=random(3))}), 1.0),))
    machine.packed = cpu.pack_recurrence(LAYERS["mamba of real size"][0])
    with pytest.raises(ValueError, match="larger state"):
        machine.step(span)
    wrong = {"rates": random(3), "skip": random(3), "heads": Heads(4, 2, 9, 8), "norm": GatedNorm(random(7), 0, 0)}
    for field, value in wrong.items():
        with pytest.raises(ValueError, match=r"each head needs|does not match"):
            cpu.pack_recurrence(replace(recurrence, **{field: value}))
