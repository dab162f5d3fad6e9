"""With a GPU, these tests run on it. Without one, they run on a stand-in, and Triton interprets its kernels.

A run of the whole suite skips them where neither is possible. A run that asks for them fails there.
"""

import dataclasses
import importlib.util
import os
from pathlib import Path

import pytest
import torch

from lorakit import Engine
from lorakit.backends import devices
from lorakit.backends.choice import reference_backend
from lorakit.models import loading

FOLDER = Path(__file__).parent
HAS_TRITON = importlib.util.find_spec("triton") is not None  # it is built for Linux only

if not HAS_TRITON:
    collect_ignore_glob = ["test_*.py"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail unless tests/cuda can run on a real GPU")


def pytest_configure(config):
    if obstacle := obstacle_to_what_is_asked(config):
        raise pytest.UsageError(f"The CUDA tests cannot run: {obstacle}.")


def obstacle_to_what_is_asked(config):
    if config.getoption("--require-gpu", False):
        return obstacle_to_gpu()
    named = [(config.invocation_params.dir / each.partition("::")[0]).resolve() for each in config.args]
    if any(path.is_relative_to(FOLDER) for path in named):
        return obstacle_to_both()
    return None


def obstacle_to_gpu():
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    if not (HAS_TRITON and importlib.util.find_spec("flashinfer")):
        return "lorakit's cuda extra is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET=1 keeps the kernels off the GPU"
    return None


def obstacle_to_both():
    has_stand_in = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"
    if has_stand_in or not obstacle_to_gpu():
        return None
    return f"{obstacle_to_gpu()}, and the stand-in for a GPU needs Triton with TRITON_INTERPRET=1"


@pytest.fixture(scope="session")
def make_gpu():
    from gpu_stand_in import StandInGpu
    from triton.runtime.interpreter import interpreter_builder

    from lorakit.backends.cuda.gpu import Gpu

    if obstacle := obstacle_to_both():
        pytest.skip(obstacle)
    if not obstacle_to_gpu():
        return lambda: Gpu(torch.device("cuda", torch.cuda.current_device()))
    # Checking every integer operation for overflow takes most of the interpreter's time.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    return lambda: StandInGpu(torch.device("cpu"))


@pytest.fixture
def gpu(make_gpu):
    return make_gpu()


@pytest.fixture
def narrow(gpu):
    """Triton's interpreter cannot multiply in bfloat16."""
    return torch.bfloat16 if gpu.device.type == "cuda" else torch.float16


@pytest.fixture(scope="module")
def open_engine(make_gpu):
    from lorakit.backends.cuda import warm_up
    from lorakit.backends.cuda.backend import CudaBackend
    from lorakit.backends.cuda.buckets import Bucket

    engines = []

    def make(source, bucket_rows=(1,), gpu_dtype=torch.float16, stand_in_dtype=torch.float32, **options):
        gpu = make_gpu()
        dtype = gpu_dtype if gpu.device.type == "cuda" else stand_in_dtype

        def choose(options, stored):
            return reference_backend(options, stored) if options.backend == "reference" else CudaBackend(gpu, dtype)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loading, "choose_backend", choose)
            if gpu.device.type == "cpu":
                patch.setattr(devices, "profile_of", lambda device: devices.GPU)
                patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**32, 2**33))
            # The interpreter would take minutes to check every bucket.
            patch.setattr(warm_up, "buckets_up_to", lambda most: [Bucket(rows) for rows in bucket_rows])
            defaults = {"backend": "cuda", "speculative": "off", "kv_cache_tokens": 2048, "max_batch_tokens": 64}
            engines.append(Engine(source, **defaults | options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def variants(monkeypatch):
    """Of each step: the rows of its graph or None, whether it had adapters, and whether it cascaded."""
    from lorakit.backends.cuda.graphs import Graphs

    seen, run = [], Graphs.run

    def watched(graphs, batch, variant):
        seen.append((variant.bucket and variant.bucket.rows, variant.adapted, variant.cascading))
        return run(graphs, batch, variant)

    monkeypatch.setattr(Graphs, "run", watched)
    return seen
