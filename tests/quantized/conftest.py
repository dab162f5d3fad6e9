from functools import cache

import pytest
import quantized_samples


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    return cache(lambda name: quantized_samples.copy_of(name, folder))


@pytest.fixture
def scratch_sample(tmp_path):
    """A copy that a test may damage."""
    return lambda name: quantized_samples.copy_of(name, tmp_path)
