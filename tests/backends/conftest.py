import pytest
import torch

from lorakit.backends.torch.reference import ReferenceBackend


def pytest_generate_tests(metafunc):
    """`level` is each that this processor runs, and each that is emulated because it does not."""
    if "level" in metafunc.fixturenames:
        metafunc.parametrize("level", levels())


def levels():
    try:
        from lorakit.backends.cpu import _core
    except ModuleNotFoundError:
        return []
    return _core.available_levels() + _core.emulated_levels()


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
