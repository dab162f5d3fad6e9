"""Whole requests on tiny models of the newer families, with their published head sizes, against PEFT.

`make test-gpu` runs it in bfloat16, where the measure of what that type may cost is PEFT's own bfloat16.
`make test-cuda-families` runs it in float32 on the stand-in, which is too slow for every commit.
"""

import pytest
import tiny
import tiny_recurrent
import tiny_vision
import torch
from mxfp4_files import write_mxfp4

from lorakit import Request
from lorakit.backends.cuda.checking import self_check

ON_A_GPU = torch.cuda.is_available()
WINDOW = 24
COUNT, ACTIVE = (8, 4) if ON_A_GPU else (3, 2)  # of the experts
_EXPERTS = {"num_local_experts": COUNT, "num_experts_per_tok": ACTIVE, "intermediate_size": 48}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128 if ON_A_GPU else 16,
    "linear_value_head_dim": 128 if ON_A_GPU else 24,
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 256,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": 0,
}
# By a name for the case: the model's type and its config.
CASES = {
    "granitemoe": ("granitemoe", _EXPERTS | {"head_dim": 64, "attention_multiplier": 0.1, "residual_multiplier": 0.4}),
    "mixtral": ("mixtral", _EXPERTS | {"head_dim": 128}),
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 128, "num_experts": COUNT, "num_experts_per_tok": ACTIVE, "moe_intermediate_size": 48},
    ),
    "gpt_oss": ("gpt_oss", _EXPERTS | {"head_dim": 64, "sliding_window": WINDOW, "swiglu_limit": 2.0}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 128,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 64.0,
                "original_max_position_embeddings": 16,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "gemma4_small": ("gemma4_text", _GEMMA4 | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}),
    "gemma4_experts": (
        "gemma4_text",
        _GEMMA4
        | {"layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": COUNT, "top_k_experts": ACTIVE, "moe_intermediate_size": 48},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "head_dim": 64, "block_multiple_of": 8}),
    "lfm3": (
        "lfm3",
        {"layer_types": ["conv", "sliding_attention", "full_attention"], "head_dim": 64, "sliding_window": WINDOW},
    ),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA_NET
        | {"num_experts": COUNT, "num_experts_per_tok": ACTIVE, "moe_intermediate_size": 48}
        | {"shared_expert_intermediate_size": 48},
    ),
    "granite_h": (
        "granitemoehybrid",
        _EXPERTS
        | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "attention_multiplier": 0.1}
        | {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "shared_intermediate_size": 48}
        | {"mamba_n_heads": 2, "mamba_d_state": 128 if ON_A_GPU else 16, "mamba_chunk_size": 32},
    ),
}
PROJECTIONS = [*tiny_recurrent.PROJECTIONS, "per_layer_input_gate", "per_layer_projection"]
ROUTERS = ("mlp.gate.weight", "router.weight")
ANSWER_TOKENS = 40 if ON_A_GPU else 4

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft"),
]


@pytest.fixture(autouse=True)
def short_self_check(monkeypatch):
    """Its long spans are there for a GPU's sake, and take the interpreter minutes."""
    if not ON_A_GPU:
        monkeypatch.setattr(self_check, "_TALL_SPANS", ())
        monkeypatch.setattr(self_check, "_PROMPT_ROWS", (2, 1))


def make_model(folder, case, **changes):
    def as_if_trained(tensors):
        for key, tensor in tensors.items():
            if key.endswith("A_log"):  # most heads would forget within a token, which would hide a lost state
                tensors[key] = torch.linspace(-5, -1, len(tensor))
            if key.endswith("q_norm.weight") and model_type == "gemma4_text":  # nothing else scales its scores
                tensors[key] = tensor * len(tensor) ** -0.5
        return {key: tensor.bfloat16().float() for key, tensor in tensors.items()}

    model_type, config = CASES[case]
    tiny.make_model(folder, model_type, num_hidden_layers=len(config.get("layer_types", range(2))), **config | changes)
    tiny.edit_tensors(folder / "model.safetensors", as_if_trained)
    return folder


def make_adapters(model, folder):
    """One is on the experts and the routers too, if there are any."""
    parameters = dict(tiny.oracle(model).named_parameters())
    stacks = [name for name, each in parameters.items() if each.ndim == 3 and ".experts." in name]
    routers = [name for name in parameters if name.endswith(ROUTERS)]
    everywhere = {"target_modules": PROJECTIONS, "target_parameters": stacks + routers or None}
    return {
        "everywhere": tiny.make_adapter(model, folder / "everywhere", **everywhere),
        "attention": tiny.make_adapter(
            model, folder / "attention", 2, r=19, lora_alpha=38, target_modules=["v_proj", "q_proj"]
        ),
    }


def scores(oracle, completion):
    """Of the answer's tokens."""
    count = len(completion.token_ids)
    rows = tiny.oracle_logprobs(oracle, completion.prompt_token_ids + completion.token_ids)[-count - 1 : -1]
    return rows[range(count), completion.token_ids]


def assert_as_close_as_peft(completions, model, adapters):
    """In bfloat16 by medians, since a rounding that makes a token choose another expert moves that token far."""

    def errors_of(got, adapter, completion):
        return (torch.as_tensor(got) - scores(tiny.oracle(model, adapter), completion)).abs()

    cases = [(adapters.get(completion.adapter), completion) for completion in completions]
    allowed = 1e-3
    if ON_A_GPU:
        narrow = [scores(tiny.oracle(model, adapter, torch.bfloat16), completion) for adapter, completion in cases]
        allowed = 3 * torch.cat([errors_of(got, *case) for got, case in zip(narrow, cases, strict=True)]).median()
    complaints = []
    for adapter, completion in cases:
        errors = errors_of(completion.logprobs, adapter, completion)
        error = errors.median() if ON_A_GPU else errors.max()
        subject = f"adapter {completion.adapter}, {completion.cached_tokens} cached, {len(completion.drafted)} drafted"
        print(f"{subject}: off by {error:.4f}, of {allowed:.4f} allowed")
        if not error <= allowed:
            complaints.append(f"{subject}: off by {[round(each, 3) for each in errors.tolist()]}")
        if adapter and not errors_of(completion.logprobs, None, completion).mean() > 3 * error:
            complaints.append(f"{subject}: as close to the base model")
    assert not complaints, "\n".join(complaints)


@pytest.mark.parametrize("case", CASES)
def test_a_family_equals_peft(open_engine, variants, tmp_path, case):
    model = make_model(tmp_path / "model", case)
    adapters = make_adapters(model, tmp_path)
    options = {"adapters": adapters, "speculative": "ngram", "speculative_tokens": 2}
    engine = open_engine(model, (1, 16) if ON_A_GPU else (4,), torch.bfloat16, **options)
    settings = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "logprobs": True}
    variants.clear()

    # The prompts are past the window, and take several steps.
    document = tiny.tokens(150 if ON_A_GPU else 33)
    prompts = {"everywhere": document, None: tiny.tokens(40, 1), "attention": tiny.tokens(3, 2)}
    done = engine.generate([Request(prompt, adapter=name) for name, prompt in prompts.items()], **settings)
    follow_up = engine.generate([*document, *done[0].token_ids, 5, 6], adapter="everywhere", **settings)
    # The prompt suggests a 7 after each 5. It is rejected, and later guesses of 5 are accepted.
    drafted = engine.generate([5, 7, 7, 5, 7, 7], adapter="everywhere", logit_bias={5: 100}, **settings)

    assert_as_close_as_peft([*done, follow_up, drafted], model, adapters)
    assert engine.stats()["backend"] == "cuda"
    assert follow_up.cached_tokens >= len(document) - 16
    drafts = engine.stats()["drafts"]["everywhere"]
    assert drafts["proposed"] > drafts["accepted"]
    assert sum(bool(rows and adapted) for rows, adapted, _ in variants) >= ANSWER_TOKENS / 2, "too few graphs ran"


@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss"])
def test_quantised_experts_equal_the_reference_backend(open_engine, tmp_path, case):
    """Qwen's are in NF4, and gpt-oss's in MXFP4."""
    model = make_model(tmp_path / "model", case, hidden_size=96, intermediate_size=64)
    options = {"adapters": make_adapters(model, tmp_path)}
    if case == "gpt_oss":
        write_mxfp4(model, tmp_path / "narrow")
        model = tmp_path / "narrow"
    else:
        options["quantize"] = "nf4-experts"
    settings = tiny.SCORED | {"max_tokens": 2, "adapter": "everywhere"}
    prompt = tiny.tokens(100 if ON_A_GPU else 10)
    got = open_engine(model, (1,), torch.bfloat16, **options).generate(prompt, **settings)
    plain = open_engine(model, backend="reference", device="cpu", dtype="float32", **options)
    adapted, base = (
        torch.tensor(plain.generate(prompt, **settings | {"adapter": name}).prompt_logprobs[1:])
        for name in ("everywhere", None)
    )
    errors = (torch.tensor(got.prompt_logprobs[1:]) - adapted).abs()
    # In bfloat16, the measure is what the adapter changes.
    assert errors.median() < ((adapted - base).abs().median() / 5 if ON_A_GPU else 1e-3), errors.tolist()


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_5"])
def test_images(open_engine, variants, tmp_path, family):
    """On a GPU, in float16. Decoding after an image runs in a graph."""
    model = tiny_vision.Model(tmp_path / "model", family)
    text, images = "<s>See [<image> now", [tiny_vision.picture(1)]
    adapter = model.make_adapter(tmp_path / "adapter", target_modules=r".*language_model.*\.(q|v)_proj|.*\.qkv")
    engine = open_engine(model.folder, adapters={"it": adapter})
    completion = engine.generate(text, images=images, adapter="it", **tiny_vision.scored(model) | {"max_tokens": 3})
    distance = model.distance(completion, text, images, adapter)
    assert distance < (0.05 if ON_A_GPU else 1e-3)
    assert model.distance(completion, text, images) > 3 * distance
    assert variants[-1] == (1, True, False)
