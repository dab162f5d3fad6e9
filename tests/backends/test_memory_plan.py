"""What may fill a GPU has to fit it together. The GPU here is the reference backend with a GPU's profile."""

import re

import pytest
import tiny
import torch

from lorakit import LorakitError
from lorakit.backends import devices

FREE = 4_000_000
USABLE = FREE * 3 // 4  # a quarter of so small a GPU is kept for the steps
TOKEN_BYTES = 384


@pytest.fixture
def open_on_gpu(make_engine, monkeypatch):
    monkeypatch.setattr(devices, "profile_of", lambda device: devices.GPU)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (FREE, 2 * FREE))
    return lambda **options: make_engine(**{"backend": "reference", "adapters": None} | options)


def sizes_of(engine):
    stats = engine.stats()
    return stats["kv_cache_tokens"] * TOKEN_BYTES, stats["adapter_memory"]


def test_the_defaults_are_a_half_and_a_quarter(open_on_gpu):
    assert sizes_of(open_on_gpu()) == pytest.approx((FREE / 2, FREE / 4), abs=16 * TOKEN_BYTES)


@pytest.mark.parametrize("given", [{"kv_cache_tokens": 7200}, {"adapter_memory": 2_500_000}])
def test_a_default_gives_way_to_a_size_that_is_given(open_on_gpu, given):
    engine = open_on_gpu(**given)
    assert given.items() <= engine.stats().items()
    assert USABLE - 16 * TOKEN_BYTES < sum(sizes_of(engine)) <= USABLE


def test_sizes_that_fit_only_alone_are_refused_with_one_that_fits(open_on_gpu):
    with pytest.raises(LorakitError, match=r"kv_cache_tokens=7200 needs .*adapter_memory another") as refusal:
        open_on_gpu(kv_cache_tokens=7200, adapter_memory=2_500_000)
    most = int(re.search(r"to (\d+) or less", str(refusal.value))[1])
    assert sum(sizes_of(open_on_gpu(kv_cache_tokens=most, adapter_memory=2_500_000))) <= USABLE
    with pytest.raises(LorakitError, match="or less"):
        open_on_gpu(kv_cache_tokens=most + 16, adapter_memory=2_500_000)


def test_adapter_memory_alone_can_be_too_much(open_on_gpu):
    with pytest.raises(LorakitError, match="Lower adapter_memory"):
        open_on_gpu(adapter_memory=FREE)


def test_adapters_that_are_loaded_count_once(open_on_gpu, adapters):
    engine = open_on_gpu(adapter_memory=2_500_000, adapters=adapters)
    unclaimed = sum(sizes_of(engine)) - engine.stats()["adapter_bytes"]
    assert engine.stats()["adapter_bytes"] > 16 * TOKEN_BYTES
    assert USABLE - 16 * TOKEN_BYTES < unclaimed <= USABLE


def test_a_draft_models_cache_counts_too(open_on_gpu, model):
    with pytest.raises(LorakitError, match=r"kv_cache_tokens=7200 needs"):
        open_on_gpu(kv_cache_tokens=7200, speculative=model)


def test_windows_and_state_come_out_of_the_same_half(open_on_gpu, tmp_path):
    stats = open_on_gpu(source=tiny.make_model(tmp_path / "windowed", "mistral", sliding_window=24)).stats()
    assert stats["window_blocks"] * 16 * TOKEN_BYTES == pytest.approx(FREE / 2, abs=16 * TOKEN_BYTES)

    layers = {"layer_types": ["conv", "full_attention"], "conv_L_cache": 201, "block_auto_adjust_ff_dim": False}
    stats = open_on_gpu(source=tiny.make_model(tmp_path / "recurrent", "lfm2", **layers)).stats()
    slot_bytes = 200 * 72 * 4
    assert stats["state_slots"] == FREE // 4 // slot_bytes
    taken = stats["kv_cache_tokens"] * TOKEN_BYTES / 2 + stats["state_slots"] * slot_bytes
    assert FREE / 2 - slot_bytes < taken <= FREE / 2


def test_on_a_cpu_adapter_memory_is_only_a_bound(make_engine):
    assert make_engine(adapter_memory=2**50).stats()["adapter_memory"] == 2**50
