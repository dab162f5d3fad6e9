"""What Triton's interpreter cannot show: that the kernels compile for real GPUs, and all of them at start."""

import inspect
import json
import os
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import tiny
import torch
from triton.runtime.jit import KernelInterface

from lorakit.backends.cuda.checking import lockstep, self_check
from lorakit.backends.protocol import LoraPair, Update
from lorakit.base.batch import Batch, BatchSpan, StateSlots, blocks_for

# The arguments of compile_kernels.py.
PLAIN = ["80:float16", "90:bfloat16"]
# Each layout is compiled for Ampere and Hopper. Groups of 7 have a scale for each column, and need the most memory.
NARROW = [
    *("80:float16:codebook:64:1", "80:float16:affine8:7:1", "80:float16:float8:128:300"),
    *("90:bfloat16:codebook:64:300", "90:bfloat16:affine4:32:64", "90:bfloat16:float8:4096:1"),
]
EXPERTS_AND_STATE = ["90:bfloat16:experts:whole:1", "80:float16:experts:codebook:99", "90:float32:state"]
# Blackwell's two kinds have other tensor cores. These products take the most shared memory there.
BLACKWELL = ["100:bfloat16:experts:whole:99", "120:bfloat16:experts:whole:99", "100:bfloat16:affine8:16:64"]
PRODUCTS = ("_shrink", "_expand", "_narrow_product", "_expert_product")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Gives the reports of some variants."""
    variables = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton")),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    program = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.check_output(
        [sys.executable, program, *PLAIN, *NARROW, *EXPERTS_AND_STATE, *BLACKWELL], env=variables
    )
    reports = [json.loads(line) for line in output.splitlines()]
    return lambda variants: [report for report in reports if report["variant"] in variants]


def assert_usable(reports, most_shared_bytes=99 * 1024):
    """The default is the least that a GPU since Ampere gives a program."""
    for report in reports:
        assert report["warnings"] == []
        assert report["binary_bytes"] > 0
        assert report["shared_bytes"] <= most_shared_bytes
        assert report["tensor_cores"] == (report["kernel"] in PRODUCTS)


def test_the_kernels_compile_for_ampere_and_hopper(compiled):
    reports = compiled(PLAIN)
    assert [report["target"] for report in reports] == ["sm_80"] * 6 + ["sm_90"] * 6
    assert {report["narrow_loads"] for report in reports} == {0}
    assert_usable(reports, 48 * 1024)


def test_the_kernels_for_quantised_matrices_compile_for_ampere_and_hopper(compiled):
    reports = compiled(NARROW)
    names = ("_narrow_product", "_sum_splits", "_widen")
    assert {(report["target"], report["kernel"]) for report in reports} == set(product(("sm_80", "sm_90"), names))
    assert {report["narrow_loads"] for report in reports} == {0}
    assert_usable(reports)


def test_the_kernels_for_experts_and_state_compile(compiled):
    reports = compiled(EXPERTS_AND_STATE)
    assert {"_group", "_expert_product", "_split_tiles", "_mix", "_convolve", "_scan"} < {r["kernel"] for r in reports}
    assert_usable(reports)


def test_the_largest_products_compile_for_blackwell(compiled):
    reports = compiled(BLACKWELL)
    assert {report["target"] for report in reports} == {"sm_100", "sm_120"}
    assert_usable(reports)


def specialisation(kernel, arguments, options):
    """What Triton compiles a kernel anew for."""
    parameters = inspect.signature(kernel.fn).parameters
    unspecialised = kernel.kwargs.get("do_not_specialize") or ()

    def key_of(name, value):
        if torch.is_tensor(value):
            return value.dtype, value.data_ptr() % 16 == 0
        if name not in parameters or parameters[name].annotation is not inspect.Parameter.empty:
            return value  # an option of the launch, or a constant
        if isinstance(value, int) and name not in unspecialised:
            return value == 1, value % 16 == 0
        return type(value)

    named = dict(zip(parameters, arguments, strict=False)) | options
    return kernel.fn.__name__, *((name, key_of(name, value)) for name, value in named.items())


@pytest.fixture
def specialisations(gpu, monkeypatch):
    """Kernels are noted here and not run, so the self-check has nothing to compare."""
    if gpu.device.type == "cuda":
        pytest.skip("it takes the place of the interpreter")
    seen = set()

    def note(kernel, *arguments, **options):
        seen.add(specialisation(kernel, arguments, options))

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: partial(note, kernel))
    for module in (lockstep, self_check):
        monkeypatch.setattr(module, "compare", lambda *arguments, **options: None)
    return seen


EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 48}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "head_dim": 16,
}


@pytest.mark.parametrize(
    ("model_type", "config", "quantize"),
    [
        ("llama", {}, "nf4"),
        ("gpt_oss", EXPERTS | {"num_local_experts": 3, "sliding_window": 24}, None),
        ("qwen3_5_moe_text", EXPERTS | DELTA_NET | {"num_experts": 3, "moe_intermediate_size": 48}, None),
    ],
)
def test_no_step_needs_a_kernel_that_the_start_did_not_compile(
    specialisations, open_engine, tmp_path, model_type, config, quantize
):
    """Compiling one would hold up every request for seconds."""
    model = tiny.make_model(tmp_path, model_type, **config)
    engine = open_engine(model, (1, 4), stand_in_dtype=torch.float16, quantize=quantize)
    executor = engine._core.driver.stepper._runner.executor
    at_start = set(specialisations)
    assert len(at_start) > 10

    def adapter(rank):
        updates = {
            target.site: Update(pairs=[LoraPair(torch.ones(rank, target.columns), torch.ones(1, rank), 0, 1.0)])
            for target in executor.network.modules.targets.values()
            if target.kind == "linear"
        }
        return ((executor.backend.pack_adapter(updates), 1.0),)

    for rows, terms in product((1, 3, 32, 80, 257), ((), adapter(1), adapter(400))):
        blocks = tuple(range(blocks_for(rows)))
        span = BatchSpan(rows, 0, blocks, terms, window_blocks=blocks, state=StateSlots(None, ((rows, 0),)))
        for logit_rows in ((0,), tuple(range(rows))):
            executor.forward(Batch((0,) * rows, (span,), logit_rows))
    assert specialisations - at_start == set()
