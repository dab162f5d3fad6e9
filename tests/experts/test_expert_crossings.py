"""Adapters on experts, on transformers' own layers and through the commands and the server."""

import shutil
import time
from contextlib import nullcontext

import httpx2
import pytest
import tiny
import tiny_tasks
import tiny_types
import torch
from expert_adapters import STACKS, by_module, save_adapter

from lorakit import Request
from lorakit.base.errors import AdapterError
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.export.merge import merge
from lorakit.lora.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
PROMPT = tiny.tokens(20)


@pytest.mark.filterwarnings("ignore:.*transformers' own layers")
def test_on_transformers_own_layers(make_engine, tmp_path):
    """GLM has shared experts, which the usual targets also name, and a router with a vector beside its weight."""
    base = tiny_types.make_model(tmp_path / "base", "glm4_moe")
    usual = tiny.make_tuned(base)
    saving = tiny.make_tuned(base, 2, target_modules=["o_proj"], modules_to_save=["mlp.gate"])
    for name, buffer in saving.named_buffers():
        if name.endswith("default.e_score_correction_bias"):
            buffer.normal_()
    saving.save_pretrained(tmp_path / "saving")
    merged = tiny.oracle(base)
    older = save_adapter(tmp_path / "older", by_module(merged), target_modules=tiny.PROJECTIONS)

    engine = make_engine(base, adapters={"usual": usual, "saving": tmp_path / "saving", "older": older})
    oracles = {"usual": usual, "saving": saving, "older": merged, None: tiny.oracle(base)}
    answers = engine.generate([Request(PROMPT, adapter=name) for name in oracles], **tiny.SCORED)
    assert max(map(tiny.distance, answers, oracles.values())) < 1e-3
    assert min(tiny.distance(answer, oracles[None]) for answer in answers[:-1]) > 0.05

    merge(open_source(tmp_path / "saving"), tmp_path / "merged", lambda total: nullcontext(lambda: None))
    assert tiny.distance(answers[1], tiny.oracle(tmp_path / "merged")) < 1e-3


def test_verify_takes_an_adapter_with_mixtrals_older_names(base_of, tmp_path):
    base = base_of("mixtral")
    tensors = by_module(tiny.oracle(base), leaves=("w1", "w3", "w2"))
    tensors = {key.replace(".mlp.", ".block_sparse_moe."): tensor for key, tensor in tensors.items()}
    save_adapter(tmp_path, tensors, target_modules=["w1", "w2", "w3"])
    assert compare_with_peft(open_source(tmp_path), str(base), ["The quick fox"], 1e-3, False, None)["ok"]


def test_lora_bias_on_an_expert_is_refused(base_of, engine_of, tmp_path):
    tensors = by_module(tiny.oracle(base_of("mixtral")), (None, None, "w2"))
    tensors |= {key.replace("B.weight", "B.bias"): torch.ones(72) for key in tensors if "lora_B" in key}
    save_adapter(tmp_path, tensors, target_modules=["w2"], lora_bias=True)
    with pytest.raises(AdapterError, match="is lora_bias on an expert"):
        engine_of("mixtral").load_adapter("refused", tmp_path)


def test_a_server_follows_a_folder_of_them(make_engine, base_of, tmp_path):
    base = base_of("granitemoe")
    config = {"target_modules": [], "target_parameters": STACKS}
    first = tiny.make_adapter(base, tmp_path / "served/it", 1, **config)
    second = tiny.make_adapter(base, tmp_path / "next", 2, **config)
    engine = make_engine(base, adapter_dir=first.parent, watch=True)
    url = engine.serve(port=0).url
    body = {"model": "it", "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}

    def is_served(expected):
        reply = httpx2.post(f"{url}/v1/completions", json=body, trust_env=False).json()
        return reply["choices"][0]["logprobs"]["token_logprobs"][0] == pytest.approx(expected, abs=1e-3)

    before, after = (tiny.oracle_logprobs(tiny.oracle(base, each), PROMPT)[-1].max().item() for each in (first, second))
    assert abs(before - after) > 0.01
    assert is_served(before)
    shutil.copy(second / "adapter_model.safetensors", first)
    while not is_served(after):  # the test's own time limit ends this
        time.sleep(0.2)


def test_a_trace_explains_a_hit_under_an_adapter_on_experts(make_engine, base_of, tmp_path):
    base = base_of("gpt_oss")
    engine = make_engine(base, adapters={"it": tiny.make_tuned(base, target_modules=[], target_parameters=STACKS)})
    with engine.trace() as trace:
        _, again = (engine.generate(tiny.tokens(90), adapter="it", max_tokens=2) for _ in range(2))
    assert "80 of 90 prompt tokens reused" in str(trace.explain(again))


def test_embedding_with_an_adapter_on_experts(base_of, tmp_path):
    base = base_of("gemma4_text")
    tiny_tasks.make_embedder(base, tmp_path, target_modules=["q_proj"], target_parameters=STACKS)
    report = compare_with_peft(open_source(tmp_path), str(base), ["The quick fox"], 1e-3, False, None)
    assert (report["ok"], report["task"]) == (True, "embed")


def test_saved_sinks_are_refused(base_of, engine_of, tmp_path):
    base = base_of("gpt_oss")
    tiny.make_adapter(base, tmp_path, target_modules=["lm_head"], modules_to_save=["self_attn"])
    with pytest.raises(AdapterError, match="sinks is a parameter that lorakit cannot change"):
        engine_of("gpt_oss").load_adapter("refused", tmp_path)
