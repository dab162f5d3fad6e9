"""Whole requests on the CUDA backend = PEFT: in float32 on the stand-in, and in float16 on a GPU."""

import weakref
from dataclasses import replace

import pytest
import quantized_samples
import tiny
import tiny_tasks
import tiny_vision
import torch

from lorakit import LorakitError, LorakitWarning, Request
from lorakit.backends import devices
from lorakit.backends.cuda import attention, expert_kernels, inputs, lora_kernels, narrow_kernels, row_kernels, warm_up
from lorakit.backends.cuda.backend import CudaBackend
from lorakit.backends.cuda.graphs import Graphs
from lorakit.backends.cuda.inputs import InputBuffers
from lorakit.backends.sampling import on_device
from lorakit.backends.torch.matrices import NarrowMatrix
from lorakit.base.batch import Batch, BatchSpan
from lorakit.engine.loop.streams import Call, complete

SHORT = tiny.SCORED | {"max_tokens": 3}
TOLERANCE = 0.05 if torch.cuda.is_available() else 1e-3


@pytest.fixture(scope="module")
def shared(open_engine, model, adapters):
    """Cascade is taken to pay for one shared block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warm_up, "_cascade_threshold", lambda graphs, bucket: 16)
        return open_engine(model, (1, 8), adapters=adapters, speculative="ngram", speculative_tokens=2)


def assert_equals_peft(completion, model, adapter=None):
    distance = tiny.distance(completion, tiny.oracle(model, adapter))
    assert distance < TOLERANCE
    assert adapter is None or tiny.distance(completion, tiny.oracle(model)) > max(0.05, 3 * distance)


def test_a_mixed_batch_equals_peft(shared, model, adapters, variants):
    names = ["wide", None, "plain", "narrow"]
    requests = [Request(tiny.tokens(5 + 9 * index, index), adapter=name) for index, name in enumerate(names)]
    for name, completion in zip(names, shared.generate(requests, **SHORT), strict=True):
        assert_equals_peft(completion, model, adapters.get(name))
    assert {(None, True, False), (8, True, False)} <= set(variants)
    assert shared.stats()["backend"] == "cuda"


def test_a_swapped_adapter_runs_in_the_same_graph(shared, model, adapters, variants, tmp_path, monkeypatch):
    monkeypatch.delattr(Graphs, "capture")
    dora = tiny.make_adapter(model, tmp_path, r=6, use_dora=True)
    for source in (adapters["narrow"], dora):
        shared.load_adapter("swapped", source)
        completion = shared.generate([9, 8, 7], adapter="swapped", **SHORT | {"max_tokens": 2})
        assert_equals_peft(completion, model, source)
    assert variants == [(8, True, False), (1, True, False)] * 2


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("config", [{"modules_to_save": ["lm_head", "norm"]}, {"target_modules": ["embed_tokens"]}])
def test_what_no_graph_has_runs_without_one(shared, model, variants, tmp_path, config):
    shared.load_adapter("rare", tiny.make_adapter(model, tmp_path, **config))
    with torch.autocast(shared.stats()["device"].partition(":")[0], torch.bfloat16):  # as a training loop may be
        completion = shared.generate([9, 8, 7], adapter="rare", **SHORT | {"max_tokens": 2})
    assert_equals_peft(completion, model, tmp_path)
    assert variants == [(None, True, False)] * 2


def test_requests_on_one_document_cascade(shared, model, adapters, variants):
    document, settings = tiny.tokens(33, 9), {"adapter": "plain", "max_tokens": 2, "ignore_eos": True, "logprobs": True}
    answers = shared.generate([[*document, last] for last in (5, 6, 7)], **settings)
    assert [answer.cached_tokens for answer in answers] == [0, 32, 32]
    assert (8, True, True) in variants
    for answer in answers:
        rows = tiny.oracle_logprobs(tiny.oracle(model, adapters["plain"]), answer.prompt_token_ids + answer.token_ids)
        expected = rows[[33, 34], answer.token_ids].tolist()
        assert answer.logprobs == pytest.approx(expected, abs=TOLERANCE)


def test_padding_counts_towards_a_graphs_cascade(shared):
    graphs = shared._core.driver.stepper._runner.executor.graphs

    def cascades(*prefixes):
        spans = tuple(BatchSpan(1, 16, (prefix, 20 + index)) for index, prefix in enumerate(prefixes))
        return graphs.choose(Batch((0,) * len(spans), spans, ())).cascading

    # The graph for 8 rows has 4 readers. Padding shares the last one only if that reads no prefix.
    assert cascades(1, 1, 2, 3, 3, 4)
    assert not cascades(1, 2, 2, 3, 4, 4)


def test_drafts_are_verified_in_a_graph(shared, model, variants):
    settings = {"logit_bias": {5: 100}} | SHORT
    completion = shared.generate([5] * 6, **settings | {"max_tokens": 5})
    assert completion.token_ids == [5] * 5
    assert completion.drafted
    assert_equals_peft(completion, model)
    rejected = shared.generate([5, 7, 7, 5, 7, 7], **settings | {"max_tokens": 4})
    assert rejected.token_ids == [5] * 4
    assert_equals_peft(rejected, model)
    totals = shared.stats()["drafts"][None]
    assert totals["proposed"] > totals["accepted"]
    assert all(rows for rows, _, _ in variants)


def test_min_tokens_and_processed_logprobs_follow_a_graph(shared):
    settings = {"logit_bias": {tiny.END: 100}, "logprobs": True, "logprobs_mode": "processed_logprobs"}
    completion = shared.generate([9], min_tokens=1, max_tokens=3, temperature=1.0, top_k=1, **settings)
    assert completion.finish_reason == "stop"
    assert completion.token_ids[0] != tiny.END
    assert completion.logprobs[0] == pytest.approx(0, abs=1e-6)


def test_two_kinds_of_layer_with_a_window_and_caps(open_engine, tmp_path):
    config = {"sliding_window": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
    model = tiny.make_model(tmp_path, "gemma2", query_pre_attn_scalar=12, **config)
    assert_equals_peft(open_engine(model).generate(tiny.tokens(20), **SHORT), model)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "mllama"])
def test_images(open_engine, variants, tmp_path, family):
    """Decoding after an image runs in a graph with M-RoPE, and outside one with cross-attention."""
    model, text, images = tiny_vision.Model(tmp_path / "model", family), "<s>See <image> now", [tiny_vision.picture(1)]
    adapter = model.make_adapter(tmp_path / "adapter", target_modules=["q_proj", "qkv"])
    engine = open_engine(model.folder, adapters={"it": adapter})
    completion = engine.generate(text, images=images, adapter="it", **tiny_vision.scored(model) | {"max_tokens": 2})
    assert model.distance(completion, text, images, adapter) < TOLERANCE < model.distance(completion, text, images)
    assert variants[-1] == (None if family == "mllama" else 1, True, False)


# An engine takes the interpreter seconds to start, and test_narrow.py has every layout.
QUANTIZED = [*quantized_samples.FORMATS, "full"] if torch.cuda.is_available() else ["gptq-4-act-order"]


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantised_model_gives_the_answers_of_its_library(open_engine, tmp_path, name):
    """Its start also holds a graph to the same step without one."""
    options = {"adapters": quantized_samples.ADAPTERS, "quantize": "nf4" if name == "full" else None}
    engine = open_engine(quantized_samples.copy_of(name, tmp_path), **options)
    for adapter in ("dora", "saved"):
        assert quantized_samples.distance(engine, name, adapter) < TOLERANCE


def test_the_self_check_tries_the_kernel_that_only_long_prompts_use(open_engine, model, monkeypatch):
    multiply = narrow_kernels._multiply_slabs
    monkeypatch.setattr(narrow_kernels, "_multiply_slabs", lambda inputs, *others: multiply(0.8 * inputs, *others))
    with pytest.raises(LorakitError, match=r"a quantised matrix of \[120, 72\] on 257 rows is off by 20%"):
        open_engine(model, quantize="nf4")


def open_with_a_quantised_gate(open_engine, folder):
    """The shared expert's gate is a matrix with one output."""
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    config = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "shared_expert_intermediate_size": 8}
    return open_engine(tiny.make_model(folder, "qwen3_5_moe_text", head_dim=16, **experts, **config), quantize="nf4")


def test_a_lone_output_near_zero_does_not_fail_the_self_check(open_engine, tmp_path, monkeypatch):
    """cuBLAS may round partial sums to bfloat16. That error does not shrink with the sum."""
    multiply, gates = NarrowMatrix.multiply, []

    def in_rounded_halves(matrix, inputs):
        if matrix.shape[0] > 1:
            return multiply(matrix, inputs)
        gates.append(matrix)
        is_first = torch.arange(inputs.shape[1], device=inputs.device) % 2 == 0
        halves = [multiply(matrix, inputs * mask).bfloat16() for mask in (is_first, ~is_first)]
        return sum(halves).to(inputs.dtype)

    monkeypatch.setattr(NarrowMatrix, "multiply", in_rounded_halves)
    assert open_with_a_quantised_gate(open_engine, tmp_path).stats()["backend"] == "cuda"
    assert gates


def test_the_self_check_finds_one_wrong_row_of_a_lone_output(open_engine, tmp_path, monkeypatch):
    multiply = narrow_kernels.multiply

    def spoiled(inputs, matrix):
        outputs = multiply(inputs, matrix)
        if matrix.shape[0] == 1:
            outputs[outputs.abs().argmax()] *= 0.9
        return outputs

    monkeypatch.setattr(narrow_kernels, "multiply", spoiled)
    with pytest.raises(LorakitError, match=r"a quantised matrix of \[1, 72\] on 16 rows is off by 10%"):
        open_with_a_quantised_gate(open_engine, tmp_path)


def after(function, spoil):
    def spoiled(*arguments):
        result = function(*arguments)
        spoil(*arguments)
        return result

    return spoiled


def weaken_lora(patch):
    add = lora_kernels.add_lora
    patch.setattr(lora_kernels, "add_lora", lambda inputs, *others: add(0.8 * inputs, *others))


def swap_activation(patch):
    gated = row_kernels.gated_activation
    patch.setattr(row_kernels, "gated_activation", lambda values, is_silu: gated(values, not is_silu))


def lose_the_past(patch):
    table = attention.page_table
    short = lambda readers: [each._replace(tokens=each.rows) for each in readers]  # noqa: E731
    patch.setattr(attention, "page_table", lambda readers, *others: table(short(readers), *others))


def move_the_buffers(patch):
    """Right without a graph, and stale in one."""
    put, kept = InputBuffers._put, []
    patch.setattr(
        InputBuffers, "_put", after(put, lambda self, name, array: kept.append(self._tensors.pop(name, None)))
    )


def lack_nvcc(patch):
    def fail(*arguments):
        raise RuntimeError("Could not find nvcc")

    patch.setattr(attention._Level, "plan", fail)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (weaken_lora, "linear on"),
        (swap_activation, "gated_activation on"),
        (lose_the_past, "attention on"),
        (move_the_buffers, "the graph for 1 rows"),
    ],
)
def test_the_self_check_names_a_fault(open_engine, model, monkeypatch, fault, message):
    fault(monkeypatch)
    with pytest.raises(LorakitError, match=f"backend='cuda' cannot be used: .*{message}"):
        open_engine(model)


def swap_experts(patch):
    group = expert_kernels.group
    patch.setattr(expert_kernels, "group", lambda chosen, count: group((chosen + 1) % count, count))


def store_no_state(patch):
    """Right in its first step, and wrong in the next."""
    runs_of = inputs.runs_of
    patch.setattr(inputs, "runs_of", lambda spans: runs_of([replace(span, state=None) for span in spans]))


@pytest.mark.parametrize(
    ("model_type", "config", "fault", "message"),
    [
        ("mixtral", {"num_local_experts": 3}, swap_experts, "experts on"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, store_no_state, "the state that recur stores"),
    ],
)
def test_the_self_check_covers_experts_and_state(
    open_engine, tmp_path, monkeypatch, model_type, config, fault, message
):
    fault(monkeypatch)
    with pytest.raises(LorakitError, match=f"backend='cuda' cannot be used: .*{message}"):
        open_engine(tiny.make_model(tmp_path, model_type, **config))


def test_a_failure_falls_back_aloud_on_a_reference_that_batches(open_engine, model, adapters, monkeypatch):
    lack_nvcc(monkeypatch)
    first_try, start, free_memory = [], CudaBackend.start, devices.free_memory

    def watched_start(backend, network, *others, **options):
        first_try.append(weakref.ref(network))
        return start(backend, network, *others, **options)

    def free_once_the_first_try_is_gone(*arguments):
        assert not any(network() for network in first_try)
        return free_memory(*arguments)

    monkeypatch.setattr(CudaBackend, "start", watched_start)
    monkeypatch.setattr(devices, "free_memory", free_once_the_first_try_is_gone)
    with pytest.warns(LorakitWarning, match="slow reference backend: .*Could not find nvcc"):
        engine = open_engine(model, backend="auto", adapters=adapters)
    assert engine.stats()["backend"] == "reference"
    names = ["wide", None, "plain", "narrow", "wide", "plain"]
    requests = [Request(tiny.tokens(5 + 11 * index, index), adapter=name) for index, name in enumerate(names)]
    for name, completion in zip(names, engine.generate(requests, **tiny.SCORED), strict=True):
        assert_equals_peft(completion, model, adapters.get(name))


def test_nothing_takes_over_on_a_gpu_that_a_kernel_has_left_unusable(open_engine, gpu, model, monkeypatch):
    lack_nvcc(monkeypatch)
    monkeypatch.setattr(type(gpu), "is_usable", lambda gpu: False)
    with pytest.raises(LorakitError, match=r"GPU is unusable, since .*Could not find nvcc.*Restart Python"):
        open_engine(model, backend="auto")


def test_a_step_without_memory_gives_advice_and_the_engine_goes_on(shared, model, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(on_device, "sample", run_out)
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**29, 24 * 2**30))
        patch.setattr(torch.cuda, "memory_reserved", lambda device: 20 * 2**30)
        with pytest.raises(
            LorakitError, match=r"sampling 1 rows.* 24.0 GiB.* 20.0 GiB.* 3.5 GiB.* 0.5 GiB.*kv_cache_tokens"
        ):
            shared.generate([4, 5])
    assert_equals_peft(shared.generate([4, 5], **SHORT | {"max_tokens": 1}), model)
    tiny.assert_nothing_held(shared)


def test_classes_and_embeddings_share_a_step_with_an_answer(shared, model, adapters, task_adapters):
    for name in ("mood", "search"):
        shared.load_adapter(name, task_adapters[name])
    core = shared._core
    tokens = tiny.tokens(5)
    (answer,) = core.prepare([tokens[:2]], SHORT | {"adapter": "plain"}, chat=False).sequences
    (classified,) = core.prepare_task("classify", [tokens[:1]], {"adapter": "mood"}).sequences
    (embedded,) = core.prepare_task("embed", [tokens], {"adapter": "search", "pooling": "mean"}).sequences
    done = complete(Call(shared, core.driver, [answer, classified, embedded], is_batch=True))
    assert tiny.distance(done[0], tiny.oracle(model, adapters["plain"])) < TOLERANCE
    oracle = tiny_tasks.classifier_oracle(model, task_adapters["mood"])
    assert tiny_tasks.distance([classified.task.result(done[1])], oracle) < TOLERANCE
    expected = tiny_tasks.pooled(tiny_tasks.embedding_oracle(model, task_adapters["search"]), [tokens], "mean")
    tiny_tasks.assert_close(embedded.task.result(done[2]), expected[0], TOLERANCE / 10)
