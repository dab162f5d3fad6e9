"""Gemma 4's language model against transformers with PEFT."""

import shutil
from contextlib import nullcontext

import pytest
import tiny
import torch
from transformers import AutoConfig

from lorakit import LorakitError, Request
from lorakit.export.merge import merge
from lorakit.lora.source import open_source
from lorakit.models.families import obstacle_to_decoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

SLIDING, FULL = "sliding_attention", "full_attention"
COMMON = {"sliding_window": 24, "final_logit_softcapping": 6.0, "vocab_size_per_layer_input": tiny.VOCABULARY}
# As E2B, whose last writers are not the first of their types.
SMALL = COMMON | {
    "num_hidden_layers": 6,
    "layer_types": [FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "global_head_dim": 24,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "attention_bias": True,
}
# As 31B, with its head sizes.
LARGE = COMMON | {
    "layer_types": [SLIDING, FULL],
    "num_attention_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
TABLES = ["embed_tokens", "embed_tokens_per_layer", "lm_head"]
NORMS = ["q_norm", "k_norm", "post_feedforward_layernorm", "post_per_layer_input_norm", "per_layer_projection_norm"]
KINDS = {
    "plain": {"target_modules": "all-linear"},
    "dora": {"target_modules": "all-linear", "use_dora": True, "bias": "all", "modules_to_save": NORMS},
    "tables": {"target_modules": TABLES},
    "saved": {
        "target_modules": ["o_proj"],
        "lora_bias": True,
        "modules_to_save": ["k_proj", "per_layer_input_gate", "per_layer_model_projection", "embed_tokens_per_layer"],
    },
}
DOCUMENT = tiny.tokens(90)
SCORED = tiny.SCORED | {"max_tokens": 5}
UNSCORED_PROMPT = SCORED | {"prompt_logprobs": False}


def make_model(folder, model_type, config):
    """Scores have no scale but that of the norms on queries and keys, which training makes small."""
    model = tiny.make_model(folder, model_type, **config)

    def as_trained(tensors):
        for index, key in enumerate(sorted(tensors)):
            if key.endswith("layer_scalar"):
                tensors[key] = torch.tensor([0.5 + index % 7 / 10])
            if key.endswith("k_norm.weight"):
                tensors[key] *= len(tensors[key]) ** -0.5
        return {key: each.bfloat16().float() for key, each in tensors.items()}  # as published

    tiny.edit_tensors(model / "model.safetensors", as_trained)
    return model


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("small"), "gemma4_text", SMALL)
    unused = {"model.layers.4.self_attn.k_proj.weight": torch.ones(24, 72)}  # which transformers passes over too
    tiny.edit_tensors(model / "model.safetensors", lambda tensors: tensors | unused)
    return model


@pytest.fixture(scope="module", params=["small", "large"])
def tuned(request, small, tmp_path_factory):
    """A model, its adapters, and PEFT's model for each."""
    folder = tmp_path_factory.mktemp("gemma4")
    model = small if request.param == "small" else make_model(folder / "model", "gemma4_text", LARGE)
    adapters = {name: tiny.make_adapter(model, folder / name, **config) for name, config in KINDS.items()}
    return model, adapters, {name: tiny.oracle(model, adapters.get(name)) for name in (None, *adapters)}


def test_every_kind_of_adapter_equals_peft_in_one_batch_and_on_a_hit(make_engine, tuned, backend):
    model, adapters, oracles = tuned
    engine = make_engine(model, backend=backend, adapters=adapters, max_batch_tokens=37)
    requests = [Request(DOCUMENT[:11]), *(Request(DOCUMENT, adapter=name) for name in adapters)]
    for done in engine.generate(requests, **SCORED):
        assert tiny.distance(done, oracles[done.adapter]) < 1e-3, done.adapter
        assert done.adapter is None or tiny.distance(done, oracles[None]) > 0.05
    again = engine.generate(DOCUMENT, adapter=done.adapter, **UNSCORED_PROMPT)
    assert again.cached_tokens == 80
    assert again.logprobs == pytest.approx(done.logprobs, abs=1e-4)


@pytest.mark.usefixtures("compiled")
def test_integer_arithmetic_is_close_and_has_the_same_bits_alone(make_engine, tuned):
    model, adapters, oracles = tuned
    engine = make_engine(model, dtype="bfloat16", adapters=adapters, max_batch_tokens=37)
    for done in engine.generate([Request(DOCUMENT, adapter=name) for name in oracles], **SCORED):
        assert tiny.distance(done, oracles[done.adapter]) < 0.05
        engine.clear_cache()
        # Without the prompt's scores, the layers that share keys compute one row of it.
        assert engine.generate(DOCUMENT, adapter=done.adapter, **UNSCORED_PROMPT).logprobs == done.logprobs


@pytest.mark.usefixtures("compiled")
def test_guesses_change_no_bit(make_engine, small):
    options = UNSCORED_PROMPT | {"max_tokens": 30, "logit_bias": {5: 4.0, 6: 4.0}}
    engine, prompt = make_engine(small, speculative="ngram", speculative_tokens=4), [5, 5, 6] * 15
    assert engine.generate(prompt, **options).logprobs == make_engine(small).generate(prompt, **options).logprobs
    assert engine.stats()["drafts"][None]["accepted"] > 0


def test_the_unified_model_is_the_same_without_embeddings_for_each_layer(make_engine, tmp_path):
    config = {key: value for key, value in SMALL.items() if "per_layer" not in key}
    model = make_model(tmp_path, "gemma4_unified_text", config)
    tiny.assert_equals_peft(make_engine(model).generate(DOCUMENT, **SCORED), model)


def merged(adapter, folder):
    merge(open_source(adapter), folder, lambda total: nullcontext(lambda: None))
    return tiny.oracle(folder)


def with_added_token(model, folder, saved):
    base = tiny.oracle(model)
    base.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    return tiny.make_adapter(base, folder, modules_to_save=saved)


def test_an_added_token_needs_a_row_in_both_tables(make_engine, small, tmp_path):
    adapter = with_added_token(small, tmp_path / "both", TABLES)
    engine, prompt = make_engine(small, adapters={"both": adapter}), [5, tiny.VOCABULARY, 7]
    done = engine.generate(prompt, adapter="both", **SCORED)
    assert tiny.distance(done, tiny.oracle(small, adapter, vocabulary=tiny.VOCABULARY + 1)) < 1e-3
    assert tiny.distance(done, merged(adapter, tmp_path / "merged")) < 1e-3
    with pytest.raises(LorakitError, match=r"301 tokens, but .*embed_tokens_per_layer has rows for only 300"):
        engine.load_adapter("one", with_added_token(small, tmp_path / "one", ["embed_tokens", "lm_head"]))


def test_lora_on_the_keys_of_a_layer_that_shares_them_does_nothing(make_engine, small, tmp_path):
    adapter = tiny.make_adapter(small, tmp_path / "adapter")
    earlier = shutil.copytree(adapter, tmp_path / "earlier")

    def add_unused(tensors):
        own = {key: each for key, each in tensors.items() if ".layers.3.self_attn.k_proj" in key}
        return tensors | {key.replace(".3.", ".4."): each.clone() for key, each in own.items()}

    tiny.edit_tensors(earlier / "adapter_model.safetensors", add_unused)
    done = make_engine(small, adapters={"a": earlier}).generate(DOCUMENT, adapter="a", **SCORED)
    tiny.assert_equals_peft(done, small, adapter)
    assert tiny.distance(done, merged(earlier, tmp_path / "merged")) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_shared_layers": 5}, "no earlier one"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 4}, "not a multiple"),
        ({"vocab_size_per_layer_input": 200}, "another vocabulary"),
        ({"per_layer_config": {0: {"head_dim": 24}}}, "differ in their heads"),
        ({"per_layer_config": {0: {"intermediate_size": 24}}}, "intermediate_size varies"),
    ],
)
def test_a_config_that_the_decoder_cannot_build_is_named(changes, message):
    assert message in obstacle_to_decoder(AutoConfig.for_model("gemma4_text", **tiny.SHAPE | SMALL | changes))
