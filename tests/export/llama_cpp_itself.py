"""llama.cpp's own answers with our GGUF adapters, against PEFT's. Run by `make test-llama-cpp`.

The bases come from llama.cpp's converter, so nothing of ours can cancel a mistake in the adapters.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
from harness.llama import PACKAGE
from harness.servers import serving

from lorakit.export.gguf_adapter import write_gguf
from lorakit.export.gguf_families import ARCHITECTURES
from lorakit.lora.source import open_source

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft"),
]

SHAPE = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 128, "initializer_range": 0.08}
EXPERTS = {"num_experts_per_tok": 2}
SPECIAL = {
    "cohere2": {"num_hidden_layers": 4, "logit_scale": 1.0, "rotary_pct": 1.0},
    "cohere": {"logit_scale": 1.0},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16},
    "gpt2": {"n_ctx": 1024, "num_key_value_heads": 6},
    "granitemoe": EXPERTS | {"num_local_experts": 4},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "olmo3": {"num_hidden_layers": 4},
    "olmoe": EXPERTS | {"num_experts": 4, "num_key_value_heads": 6},
    "phi": {"num_key_value_heads": 6, "intermediate_size": 384},
    "qwen2": {"vocab_size": 304},  # its tokenizer class adds a token
    "qwen2_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4},
}
VISION = {"qwen2_5_vl_text": "qwen2_5_vl", "idefics3": "idefics3", "llava": "llava"}
FAMILIES = sorted({*ARCHITECTURES, *VISION})
PROMPT = tiny.tokens(23)
# llama.cpp looks GELU up in a table of float16.
TOLERANCE = 5e-3


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in folders.items():
        if family in VISION:
            make_vision_model(folder, VISION[family])
        else:
            tiny.make_model(folder, family, **SHAPE | SPECIAL.get(family, {}))
    script = Path(__file__).with_name("llama_cpp_bases.py")
    subprocess.run([sys.executable, script, os.environ["LLAMA_CPP_SOURCE"], *folders.values()], check=True)
    return folders


def make_vision_model(folder, family):
    tiny_vision.Model(folder, family)
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    if text_config["model_type"] == "llama":  # the converter goes by this field, which published models have
        tiny.edit_json(folder / "config.json", text_config=text_config | {"architectures": ["LlamaForCausalLM"]})


def fresh(family, folder):
    return tiny_vision.Oracle(folder, None).oracle() if family in VISION else tiny.oracle(folder)


def kinds_for(family, model):
    projections = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and name != "lm_head"
    ]
    if family in VISION:
        projections = [name for name in projections if "language_model" in name or "text_model" in name]
    second, third = (name.rpartition(".")[2] for name in projections[1:3])
    patterns = {"rank_pattern": {second: 7}, "alpha_pattern": {third: 3}}
    kinds = {
        "plain": {"target_modules": projections},
        "scales": {"target_modules": projections, "use_rslora": True, **patterns},
    }
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        kinds["tables"] = {"target_modules": ["embed_tokens", "lm_head"], "lora_alpha": 16}
    return kinds


def server_command(base, adapters):
    program = shutil.which("llama-server", path=PACKAGE / "bin") or shutil.which("llama-server")
    assert program, "Put llama-server on the PATH, or run benchmarks/install-llama."
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    small = ["--ctx-size", "256", "--parallel", "1", "--threads", "1", "--no-warmup", "--offline"]
    return [program, "--model", str(base), "--lora", ",".join(map(str, adapters)), *exact, *small]


def gap(server, adapter_index, model):
    """The largest difference in the log-probabilities of llama.cpp's 50 likeliest next tokens."""
    lora = [{"id": adapter_index or 0, "scale": float(adapter_index is not None)}]
    body = {"prompt": PROMPT, "n_predict": 1, "n_probs": 50, "cache_prompt": False, "lora": lora}
    # A lone byte of a longer character would be held back, with its scores.
    body["logit_bias"] = [[tiny.make_tokenizer().encode("a")[0], 100]]
    (position,) = server.post("/completion", body)["completion_probabilities"]
    tokens = [each["id"] for each in position["top_logprobs"]]
    logprobs = torch.tensor([each["logprob"] for each in position["top_logprobs"]])
    assert len(tokens) == 50
    return float((logprobs - tiny.oracle_logprobs(model, PROMPT)[-1, tokens]).abs().max())


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_answers_as_peft_does(bases, tmp_path, family):
    folder = bases[family]
    assert (folder / "base.gguf").exists(), "llama.cpp's converter failed: see the output of the setup"
    base = fresh(family, folder)
    tuned = {}
    for kind, config in kinds_for(family, base).items():
        tuned[kind] = tiny.make_tuned(fresh(family, folder), **config)
        tuned[kind].save_pretrained(tmp_path / kind)
        write_gguf(open_source(tmp_path / kind), tmp_path / f"{kind}.gguf")
    command = server_command(folder / "base.gguf", [tmp_path / f"{kind}.gguf" for kind in tuned])
    variables = {"LD_LIBRARY_PATH": str(Path(command[0]).parents[1] / "lib")}
    with serving(command, tmp_path, variables) as server:
        gaps = {"base": gap(server, None, base)}
        for index, (kind, model) in enumerate(tuned.items()):
            gaps[kind] = gap(server, index, model)
            assert gap(server, index, base) > 10 * TOLERANCE, kind
    print(family, gaps)
    assert max(gaps.values()) < TOLERANCE, gaps
