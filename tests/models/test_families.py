"""Each family against transformers with PEFT, with prefix caching on."""

import pytest
import tiny

from lorakit import Engine, LorakitError, LorakitWarning, Request

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WINDOW = {"sliding_window": 24}
ALTERNATING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5}
GEMMA = {**ALTERNATING, "query_pre_attn_scalar": 20, "final_logit_softcapping": 6.0, "attn_logit_softcapping": 2.0}
FAMILIES = {
    "mistral": {**WINDOW, "head_dim": 80},
    "qwen2": {**ALTERNATING, "use_sliding_window": True, "shard": "100KB"},
    "qwen3": {"head_dim": 96, "attention_bias": True},
    "phi3": {**WINDOW, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}},
    "gemma2": {**GEMMA, "head_dim": 256},
    "gemma3_text": GEMMA
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": LINEAR,
        }
    },
    "ministral3": {
        **WINDOW,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 32.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.4,
        },
    },
    "smollm3": {**ALTERNATING, "use_sliding_window": True, "no_rope_layers": [1, 0]},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
}
FOREIGN = {
    "gpt2": ({}, ["c_attn", "c_proj", "c_fc"], "wte", ["ln_1", "ln_f"]),
    "olmoe": (
        {"num_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 104},
        ["q_proj", "v_proj", "o_proj"],
        "embed_tokens",
        ["norm"],
    ),
    "llama": ({"hidden_act": "relu"}, ["k_proj", "up_proj"], "embed_tokens", ["input_layernorm"]),
}


def assert_all_equal_peft(engine, model, adapters):
    """At lengths just under, at and far over the window, and again on a hit."""
    document = tiny.tokens(90)
    requests = [Request(document[:length], adapter=name) for name in (None, *adapters) for length in (11, 24, 90)]
    completions = engine.generate(requests, **tiny.SCORED)
    for name in (None, *adapters):
        oracle = tiny.oracle(model, adapters.get(name))
        own = [done for done in completions if done.adapter == name]
        assert max(tiny.distance(done, oracle) for done in own) < 1e-3, name
        assert name is None or tiny.distance(own[-1], tiny.oracle(model)) > 0.05
        again = engine.generate(document, adapter=name, **tiny.SCORED | {"prompt_logprobs": False})
        assert again.cached_tokens == 80
        assert again.logprobs == pytest.approx(own[-1].logprobs, abs=1e-4)
        if engine.stats()["backend"] == "cpu":
            assert again.logprobs == own[-1].logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_on_our_decoder(make_engine, tmp_path, backend, family):
    model = tiny.make_model(tmp_path / "model", family, **FAMILIES[family])
    norms = ["q_norm", "k_norm", "input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"]
    adapters = {
        "plain": tiny.make_adapter(model, tmp_path / "plain", target_modules="all-linear"),
        "dora": tiny.make_adapter(
            model, tmp_path / "dora", target_modules="all-linear", use_dora=True, modules_to_save=norms
        ),
        "tables": tiny.make_adapter(model, tmp_path / "tables", target_modules=["embed_tokens", "lm_head"]),
    }
    engine = make_engine(model, backend=backend, adapters=adapters, max_batch_tokens=37)
    assert engine.stats()["backend"] == backend
    assert_all_equal_peft(engine, model, adapters)


@pytest.mark.parametrize("family", FOREIGN)
def test_another_model_runs_on_transformers_layers_and_says_so_once(make_engine, tmp_path, family):
    config, targets, embedding, norms = FOREIGN[family]
    model = tiny.make_model(tmp_path / "model", family, **config)
    configs = {
        "plain": {"target_modules": targets},
        "dora": {"target_modules": targets, "use_dora": True, "bias": "all"},
        "tables": {"target_modules": [embedding, "lm_head"], "modules_to_save": norms},
    }
    adapters = {name: tiny.make_adapter(model, tmp_path / name, **config) for name, config in configs.items()}
    with pytest.warns(LorakitWarning, match="transformers' own layers, which is slower") as said:
        engine = make_engine(model, adapters=adapters, max_batch_tokens=37)
    assert [each.category for each in said].count(LorakitWarning) == 1
    assert_all_equal_peft(engine, model, adapters)
    with pytest.raises(LorakitError, match="backend='cpu' cannot be used"):
        Engine(model, backend="cpu")


@pytest.mark.parametrize(("family", "config"), [("bert", {"is_decoder": False}), ("gemma", {"is_causal": False})])
def test_a_model_that_is_not_causal_is_refused(tmp_path, family, config):
    with pytest.raises(LorakitError, match="not a causal language model"):
        Engine(tiny.make_model(tmp_path, family, **config), device="cpu")


def test_longrope_is_fixed_for_each_request_and_is_part_of_its_key(make_engine, tmp_path, backend):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = tiny.make_model(tmp_path, "phi3", original_max_position_embeddings=64, rope_parameters=rope)
    engine, document = make_engine(model, backend=backend), tiny.tokens(100)
    for completion in engine.generate([document, document[:40], document[:60]], **tiny.SCORED):
        tiny.assert_equals_peft(completion, model)

    engine.clear_cache()
    cached = [engine.generate(document[:length], max_tokens=2).cached_tokens for length in (100, 40, 90, 50)]
    assert cached == [0, 0, 80, 32]
    unlimited = engine.generate(document[:40], ignore_eos=True)
    assert (len(unlimited.token_ids), unlimited.finish_reason) == (25, "length")


def test_dynamic_rope_runs_up_to_its_original_length(make_engine, tmp_path, backend):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny.make_model(tmp_path, max_position_embeddings=64, rope_parameters=rope)
    engine = make_engine(model, backend=backend)
    tiny.assert_equals_peft(engine.generate(tiny.tokens(52), **tiny.SCORED), model)
    with pytest.raises(LorakitError, match="context holds 64"):
        engine.generate(tiny.tokens(53), **tiny.SCORED)
