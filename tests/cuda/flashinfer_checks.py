"""Our calls against the installed FlashInfer, without a GPU. `make test-flashinfer` runs this for two versions.

FlashInfer's own Python takes each call, down to the compiled module that it would load. Its planner, which is host
code, is compiled and run. Its kernels are compiled for the variants that our calls ask for, and are not run.
"""

import contextlib
import ctypes
import inspect
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import attention_cases as cases
import gpu_stand_in
import pytest
import torch

from lorakit.backends.cuda.attention import PagedAttention
from lorakit.backends.cuda.buckets import MOST_ROWS, Bucket, buckets_up_to
from lorakit.backends.cuda.cache import workspace_bytes
from lorakit.backends.cuda.start_up import failure_of
from lorakit.backends.cuda.toolchain import import_flashinfer
from lorakit.base.batch import BLOCK_TOKENS, BatchSpan

os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")  # in place of asking the GPU
flashinfer = import_flashinfer()
assert shutil.which("nvcc"), "these checks need nvcc on PATH"

# Type, query heads, key heads, head size, window and cap. Together they have each switch of the kernel both ways.
VARIANTS = {
    "llama": (torch.bfloat16, 8, 2, 128, 0, 0.0),
    "phi": (torch.float16, 3, 3, 96, 21, 0.0),
    "qwen": (torch.float16, 7, 1, 64, 0, 0.0),
    "gemma": (torch.bfloat16, 4, 2, 256, 21, 3.0),
    "gemma4": (torch.bfloat16, 8, 1, 512, 0, 0.0),
}


class CompiledModule:
    """Stands where FlashInfer would load a library, and takes the arguments of its C++ functions."""

    def __init__(self):
        self.plans = []
        self.ragged_run = None

    def plan(self, floats, integers, pinned, row_starts, page_starts, lengths, rows, readers, *others):
        query_heads, kv_heads, page_size, is_graph, head_size = others[:5]
        assert page_size == BLOCK_TOKENS
        self.plans.append(
            (row_starts, page_starts, rows, readers, query_heads, kv_heads, head_size, is_graph, others[7])
        )
        return [0]

    def paged_run(self, floats, integers, plan, q, keys, values, *others):
        table, (out, lse, mask_mode, layout, window_left) = others[:4], others[4:9]
        cap, scale = [each for each in others[9:] if isinstance(each, float)][:2]
        assert layout == flashinfer.utils.TensorLayout.NHD.value
        assert all(each.dtype == torch.int32 for each in table)
        causal = mask_mode == flashinfer.utils.MaskMode.CAUSAL.value
        settings = {"causal": causal, "window_left": window_left, "sm_scale": scale, "logits_soft_cap": cap}
        gpu_stand_in.attend(q, keys, values, table, out, lse, **settings)

    merge_state_in_place = staticmethod(gpu_stand_in.merge)


@pytest.fixture
def gpu(monkeypatch):
    """The real package, with its builds noted and not made, and with torch's streams and pinned memory left out."""
    module, specs, empty = CompiledModule(), {}, torch.empty
    for cached in (flashinfer.prefill.get_batch_prefill_module, flashinfer.cascade.get_cascade_module):
        cached.cache_clear()
    monkeypatch.setattr(
        flashinfer.jit.core.JitSpec, "build_and_load", lambda spec: specs.update({spec.name: spec}) or module
    )
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return SimpleNamespace(
        flashinfer=flashinfer, device=torch.device("cpu"), multiprocessors=1, module=module, specs=specs
    )


def run_steps(gpu, variant, bucket, seeds):
    dtype, query_heads, kv_heads, head_size, window, cap = VARIANTS[variant]
    cache = cases.random_cache(gpu, kv_heads, head_size, dtype)
    attention, style = PagedAttention(cache, bucket), cases.style_of(head_size, window, cap)
    errors = [
        cases.error_of_a_step(attention, cache, bucket, cases.random_spans(seed, 32), query_heads, style, cascading)
        for seed in seeds
        for cascading in (False, True)
    ]
    return [error for error in errors if error is not None]


@pytest.mark.parametrize("bucket", [None, Bucket(32)], ids=["eager", "graph"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_what_reaches_the_compiled_module_is_the_right_attention(gpu, variant, bucket):
    errors = run_steps(gpu, variant, bucket, range(10))
    assert len(errors) >= 18
    assert max(errors) < 0.04  # a few roundings to bfloat16, of values up to 4


def test_the_merge_takes_our_keywords():
    assert list(inspect.signature(flashinfer.merge_state_in_place).parameters) == list(
        inspect.signature(gpu_stand_in.merge).parameters
    )


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    library = tmp_path_factory.mktemp("planner") / "planner.so"
    headers = [flashinfer.jit.env.FLASHINFER_INCLUDE_DIR, *flashinfer.jit.env.CCCL_INCLUDE_DIRS]
    command = ["nvcc", "-std=c++20", "-arch=sm_80", "-shared", "-Xcompiler=-fPIC", *(f"-I{each}" for each in headers)]
    subprocess.run([*command, Path(__file__).with_name("flashinfer_planner.cu"), "-o", library], check=True)
    return ctypes.CDLL(str(library))


def planned(planner, multiprocessors, row_starts, page_starts, *numbers):
    """The bytes of workspace that a plan takes, and the figures that a graph would capture of it."""
    out = torch.zeros(32, dtype=torch.long)
    pointers = (ctypes.c_void_p(each.data_ptr()) for each in (row_starts, page_starts, out))
    assert planner.plan(multiprocessors, *pointers, *map(int, numbers)) == 0
    return int(out[0]), tuple(out[1:].tolist())


@pytest.mark.parametrize(
    "heads",
    [(32, 8, 128), (32, 32, 128), (28, 4, 128), (9, 3, 64), (8, 1, 256), (71, 1, 64), (8, 1, 512), (32, 4, 512)],
)
@pytest.mark.parametrize("window", [0, 4096])
def test_the_planner_fits_the_workspace_and_keeps_what_a_graph_captured(gpu, planner, heads, window):
    query_heads, kv_heads, head_size = heads
    cache, style = cases.random_cache(gpu, kv_heads, head_size, torch.bfloat16), cases.style_of(head_size, window)
    gpu.module.paged_run = gpu.module.merge_state_in_place = lambda *arguments: None
    for bucket in (None, *buckets_up_to(MOST_ROWS)):
        attention, rows = PagedAttention(cache, bucket), bucket.rows if bucket else 2048
        long_past = [BatchSpan(count, 30000, (0,) * 2100) for count in (1, min(rows, 65), 1 if bucket else rows)]
        gpu.module.plans.clear()
        for spans in [*(cases.random_spans(seed, rows) for seed in range(8)), *((span,) for span in long_past)]:
            for cascading in (False, True):
                cases.run_a_step(attention, cache, bucket, spans, query_heads, style, cascading)
        for multiprocessors in (20, 132):
            results = [(plan[3], *planned(planner, multiprocessors, *plan)) for plan in gpu.module.plans]
            assert max(nbytes for _, nbytes, _ in results) <= workspace_bytes(*heads, multiprocessors)
            frozen = {(readers, figures) for readers, _, figures in results}
            assert bucket is None or len(frozen) == len(dict(frozen))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("variant", VARIANTS)
def test_nvcc_builds_what_we_ask_for(gpu, variant, tmp_path, monkeypatch):
    # The link names the driver's library, which comes with a GPU. An empty one will do, since nothing is loaded.
    subprocess.run(["c++", "-shared", "-x", "c++", os.devnull, "-o", tmp_path / "libcuda.so"], check=True)
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    run_steps(gpu, variant, None, [0])
    assert gpu.specs
    for spec in gpu.specs.values():
        spec.build(verbose=False, need_lock=True)
        assert spec.get_library_path().stat().st_size > 0


def test_a_failed_build_shows_the_compilers_words(gpu, tmp_path):
    source = tmp_path / "broken.cu"
    source.write_text("#include <no_such_header.h>\n")
    spec = flashinfer.jit.core.gen_jit_spec("lorakit_broken", [source])
    with pytest.raises(RuntimeError) as raised:
        spec.build(verbose=False, need_lock=True)
    assert "no_such_header.h: No such file" in str(failure_of(raised.value))
