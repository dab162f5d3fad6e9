"""Asking for these tests where they cannot run is a failure."""

from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def ask(request, monkeypatch):
    """Starts this folder's conftest as pytest would for a command line, on a machine without a GPU."""
    conftest = request.config.pluginmanager.get_plugin(str(request.path.with_name("conftest.py")))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(path, interpret, require_gpu=False):
        monkeypatch.setenv("TRITON_INTERPRET", interpret)
        where = SimpleNamespace(dir=request.config.rootpath)
        conftest.pytest_configure(
            SimpleNamespace(args=[path], invocation_params=where, getoption=lambda name, default: require_gpu)
        )

    return run


def test_the_stand_in_does_not_pass_for_a_gpu(ask):
    ask("tests/cuda", interpret="1")
    with pytest.raises(pytest.UsageError, match="finds no NVIDIA GPU"):
        ask("tests/cuda", interpret="1", require_gpu=True)


@pytest.mark.parametrize("path", ["tests/cuda", "tests/cuda/test_engine.py::test_images"])
def test_only_a_run_of_the_whole_suite_may_skip(ask, path):
    ask("tests", interpret="0")
    with pytest.raises(pytest.UsageError, match="needs Triton with TRITON_INTERPRET=1"):
        ask(path, interpret="0")
