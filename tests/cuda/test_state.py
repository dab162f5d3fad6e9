"""The kernels for recurrent layers against the plain loop, in their results and in every slot of the state."""

import pytest
import torch

from lorakit.backends.cuda.buckets import Bucket
from lorakit.backends.cuda.cache import CudaCache
from lorakit.backends.cuda.inputs import InputBuffers
from lorakit.backends.protocol import CacheLayout, CacheSizes, StateShape
from lorakit.backends.torch.recurrence import ScanInputs, TokenScanner
from lorakit.base.batch import Batch, BatchSpan, StateSlots

ON_A_GPU = torch.cuda.is_available()
PROMPT = 700 if ON_A_GPU else 19
SLOTS = 12
SPANS = tuple(
    BatchSpan(rows, 0, (), state=StateSlots(read, writes))
    for rows, read, writes in [
        (PROMPT, None, ((16, 0), (PROMPT, 1))),  # a prompt with a snapshot
        (3, 2, ((1, 2), (2, 3), (3, 4))),  # drafts, whose first state takes the place of the one that was read
        (1, 5, ((1, 5), (1, 6))),
        (2, 7, ((1, 8),)),  # two spans after one snapshot
        (1, 7, ()),
        (1, None, ((1, 9),)),  # over what another sequence left
    ]
)
ROWS = sum(span.rows for span in SPANS)


@pytest.fixture
def random(gpu):
    chance = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=chance).to(gpu.device)


@pytest.fixture
def compare(gpu, random):
    """Runs `operate(scanner, memory)` with the tables of a graph, where the step fits one."""

    def both(shape, operate):
        cache = CudaCache(CacheLayout(state=StateShape(1, 1)), CacheSizes(1), torch.float16, gpu)
        inputs = InputBuffers(cache, None if ON_A_GPU else Bucket(ROWS)).load(Batch((0,) * ROWS, SPANS, ()))
        # A layer's share of a slot lies between others.
        memory = random(SLOTS, 3, *shape)
        memory[9] = torch.nan
        expected_memory = memory.clone()
        got = operate(inputs.scanner, memory[:, 1])
        expected = operate(TokenScanner(SPANS), expected_memory[:, 1])
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(memory, expected_memory, rtol=1e-4, atol=1e-4, equal_nan=True)

    return both


@pytest.mark.parametrize(("channels", "taps"), [(70, 4), (5, 7), (5, 1), *[(1024, 3), (6144, 4)] * ON_A_GPU])
def test_convolution(compare, random, channels, taps):
    inputs, weight = random(ROWS, channels + 9)[:, 3:-6], random(channels, taps)
    compare((taps - 1, channels), lambda scanner, history: scanner.convolve(inputs, weight, history))


# Heads, key heads, key size, value size, and whether it is a delta net. The last three are Qwen3.5's and Granite's.
SCANS = [(2, 1, 130, 6, True), (4, 2, 9, 7, False)]
SCANS += [(16, 16, 128, 128, True), (32, 16, 128, 128, True), (48, 1, 128, 64, False)] * ON_A_GPU


@pytest.mark.parametrize(("heads", "key_heads", "key_size", "value_size", "is_delta"), SCANS)
def test_scan(compare, random, heads, key_heads, key_size, value_size, is_delta):
    queries, keys = random(2, ROWS, key_heads, key_size) * key_size**-0.5
    log_decays, strengths = -0.1 * random(ROWS, heads).abs(), random(ROWS, heads).sigmoid()
    inputs = ScanInputs(queries, keys, random(ROWS, heads, value_size), log_decays, strengths, is_delta)
    compare((heads, value_size, key_size), lambda scanner, matrices: scanner.scan(inputs, matrices))
