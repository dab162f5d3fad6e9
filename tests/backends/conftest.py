import pytest
import torch

from lorakit.backends.torch.reference import ReferenceBackend


@pytest.fixture(params=["portable", "avx2", "avx512", "avx512bf16"])
def level(request, compiled):
    if request.param not in compiled.available_levels():
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def cpu(level, dtype):
    from lorakit.backends.cpu.backend import CpuBackend

    return CpuBackend(dtype, level, threads=3)


@pytest.fixture
def reference():
    return ReferenceBackend(torch.device("cpu"), torch.float32)
