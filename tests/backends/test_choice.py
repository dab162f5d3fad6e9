import sys

import pytest
import torch

from lorakit import LorakitError, LorakitWarning
from lorakit.backends import choice
from lorakit.backends.choice import LEVEL_VARIABLE, choose_backend
from lorakit.backends.cpu import self_check
from lorakit.backends.devices import GPU
from lorakit.base.options import EngineOptions


def choose(stored=torch.bfloat16, **options):
    return choose_backend(EngineOptions.parse({"device": "cpu"} | options), stored)


def test_the_best_level_is_the_default(compiled, monkeypatch):
    monkeypatch.delenv(LEVEL_VARIABLE, raising=False)
    assert (choose().name, choose().level) == ("cpu", compiled.available_levels()[0])


def test_a_variable_forces_each_level(compiled, dtype, monkeypatch):
    for level in compiled.available_levels():
        monkeypatch.setenv(LEVEL_VARIABLE, level)
        assert choose(dtype).level == level


def test_the_widest_tiles_are_tested_on_any_x86(compiled):
    levels = compiled.available_levels() + compiled.emulated_levels()
    assert any("avx512" in level for level in levels) == compiled.HAS_FAST_INTEGERS, "Run `make install`."


def test_an_unknown_level_is_refused(compiled, monkeypatch):
    monkeypatch.setenv(LEVEL_VARIABLE, "mmx")
    with pytest.raises(LorakitError, match=r"runs only .*portable"):
        choose()


def test_the_self_check_notices_wrong_weights(cpu, reference, monkeypatch):
    assert self_check.agrees(cpu, reference)
    pack = cpu.pack_matrix
    monkeypatch.setattr(cpu, "pack_matrix", lambda parts: pack([part.roll(1, 1) for part in parts]))
    assert not self_check.agrees(cpu, reference)


@pytest.mark.parametrize("wrong_bits", [8, 12])
def test_the_self_check_notices_wrong_integers(compiled, monkeypatch, wrong_bits):
    backend = choose()
    pack = backend.pack_rounded

    def pack_wrongly(parts, bias, bits):
        return pack([part.roll(int(bits == wrong_bits), 1) for part in parts], bias, bits)

    monkeypatch.setattr(backend, "pack_rounded", pack_wrongly)
    assert not self_check.agrees(backend, choose())


def test_a_level_that_fails_its_check_is_not_used(compiled, monkeypatch):
    if len(compiled.available_levels()) == 1:
        pytest.skip("there is no level above the portable one")
    monkeypatch.delenv(LEVEL_VARIABLE, raising=False)
    monkeypatch.setattr(self_check, "agrees", lambda backend, trusted: False)
    with pytest.warns(LorakitWarning, match="gave wrong results"):
        assert choose().level == "portable"


def test_a_missing_core_is_said_aloud(monkeypatch):
    monkeypatch.setitem(sys.modules, "lorakit.backends.cpu._core", None)
    with pytest.warns(LorakitWarning, match="without its compiled core"):
        assert choose().name == "reference"
    with pytest.raises(LorakitError, match="without its compiled core"):
        choose(backend="cpu")


@pytest.mark.parametrize(
    ("stored", "used"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32), (torch.float32, torch.float32)],
)
def test_auto_dtype_loses_nothing_of_the_files(stored, used):
    assert choose(stored).dtype == used


@pytest.mark.parametrize(
    ("options", "message"), [({"dtype": "float16"}, "does not compute in float16"), ({"device": "gpu9"}, "gpu9")]
)
def test_what_a_cpu_cannot_do_is_refused(options, message):
    with pytest.raises(LorakitError, match=message):
        choose(**options)


def test_cuda_by_name_needs_a_gpu():
    with pytest.raises(LorakitError, match=r"backend='cuda' cannot be used: .*need an NVIDIA GPU"):
        choose(backend="cuda")


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Choosing touches no memory, so a device's name is enough."""
    monkeypatch.setattr(choice, "_choose_device", lambda options: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")


def assert_gives_way(cause, **options):
    with pytest.warns(LorakitWarning, match=f"reference backend: .*{cause}"):
        backend = choose(**options)
    assert (backend.name, backend.device.type, backend.profile) == ("reference", "cuda", GPU)
    with pytest.raises(LorakitError, match=f"backend='cuda' cannot be used: .*{cause}"):
        choose(backend="cuda", **options)


def test_float32_on_a_gpu_gives_way(pretend_gpu):
    assert_gives_way("float32", dtype="float32")


def test_an_old_gpu_gives_way(pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert_gives_way("Tesla T4")


def test_a_missing_or_broken_flashinfer_gives_way(pretend_gpu, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert_gives_way(r"flashinfer is not installed.*pip install 'lorakit\[cuda\]'")
    monkeypatch.delitem(sys.modules, "flashinfer")
    (tmp_path / "flashinfer.py").write_text("raise OSError('libcudart is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    assert_gives_way("libcudart is missing")


def test_the_reference_by_name_says_nothing(pretend_gpu):
    assert choose(backend="reference").name == "reference"
