"""What the CUDA backend does around its start: finding nvcc, quoting a failed build, capturing a graph."""

import contextlib
import gc
import os
import subprocess
from unittest import mock

import pytest
import torch

from lorakit.backends.cuda.gpu import Gpu
from lorakit.backends.cuda.start_up import failure_of
from lorakit.backends.cuda.toolchain import point_at_toolkit

COMMAND = "/usr/local/cuda/bin/nvcc -Xfatbin=-compress-all -Werror error -c " + "-isystem /include " * 50
NINJA_OUTPUT = """ninja: Entering directory `/home/me/.cache/flashinfer'
[1/9] {command}
FAILED: [code=1] a.o
{command}
{message}
[2/9] {command}
FAILED: [code=1] b.o
{command}
{message}
ninja: build stopped: subcommand failed.
"""


def failed_build(message):
    """As FlashInfer raises it."""
    output = NINJA_OUTPUT.format(command=COMMAND, message=message)
    error = RuntimeError(f"Ninja build failed. Ninja output:\n{output}")
    error.__cause__ = subprocess.CalledProcessError(1, ["ninja"], output)
    return error


@pytest.mark.parametrize(
    "cause",
    [
        "<command-line>: fatal error: cuda_runtime.h: No such file or directory",
        "nvcc fatal   : Unsupported gpu architecture 'compute_120a'",
        "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found",
        "/usr/bin/ld: cannot find -lcuda",
        "Killed",
    ],
)
def test_a_failed_build_shows_its_cause(cause):
    failure = failure_of(failed_build(f"In file included from a.cu:1:\n{cause}\ncompilation terminated."))
    assert str(failure) == f"the CUDA kernels failed at start (a build failed: {cause})"
    assert cause not in failure.public_message


def test_a_failure_in_unknown_words_shows_its_last_lines():
    assert "Speicherzugriffsfehler)" in str(failure_of(failed_build("Speicherzugriffsfehler")))


def test_a_missing_program_is_named():
    assert "ninja: No such file" in str(failure_of(FileNotFoundError(2, "No such file or directory", "ninja")))


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def toolkit(tmp_path):
    """Like the real nvcc, this one takes the folder of the path that started it for its own."""
    toolkit = tmp_path / "cuda 13"
    write_program(toolkit / "bin/nvcc", 'echo "#\\$ _HERE_=${0%/*}" >&2')
    (toolkit / "include").mkdir()
    (toolkit / "include/cuda_runtime.h").touch()
    (tmp_path / "bin").mkdir()
    with mock.patch.dict(os.environ, {"PATH": str(tmp_path / "bin")}, clear=True):
        yield toolkit


@pytest.mark.parametrize("is_named", [False, True], ids=["on PATH", "under CUDA_HOME"])
@pytest.mark.parametrize("kind", ["link", "wrapper"])
def test_nvcc_behind_a_link_or_a_wrapper_leads_to_its_toolkit(toolkit, tmp_path, kind, is_named):
    real, front = toolkit / "bin/nvcc", tmp_path / "bin/nvcc"
    if kind == "link":
        front.symlink_to(real)
    else:
        write_program(front, f'exec "{real}" "$@"')
    if is_named:
        os.environ.update(CUDA_HOME=str(tmp_path), PATH="")
    point_at_toolkit()
    assert os.environ["CUDA_HOME"] == str(toolkit)
    assert os.environ["FLASHINFER_NVCC"] == str(real if kind == "link" else front)


@pytest.mark.parametrize(("variable", "folder"), [("PATH", "bin"), ("CUDA_HOME", ""), ("PATH", "nothing")])
def test_a_toolkit_in_its_place_and_no_toolkit_change_nothing(toolkit, variable, folder):
    os.environ[variable] = str(toolkit / folder)
    before = dict(os.environ)
    point_at_toolkit()
    assert os.environ == before


@pytest.fixture
def streamless_gpu(monkeypatch):
    """The real class, with torch's streams and graphs left out."""
    for name in ("CUDAGraph", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    gpu = Gpu.__new__(Gpu)
    gpu.device = gpu._graph_pool = gpu._capture_stream = mock.Mock()
    return gpu


@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_collected_during_a_capture(streamless_gpu, fails):
    seen = []

    def run():
        seen.append(gc.isenabled())
        if fails and len(seen) == 2:
            raise RuntimeError

    with pytest.raises(RuntimeError) if fails else contextlib.nullcontext():
        streamless_gpu.capture(run)
    assert (*seen, gc.isenabled()) == (True, False, True)  # the run ahead, the capture, and afterwards
