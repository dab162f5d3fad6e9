"""Every kind of adapter, saved by the real PEFT, against PEFT on a fresh base."""

import shutil

import pytest
import tiny
import torch

from lorakit import LorakitError, Request

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

TABLES = ["embed_tokens", "lm_head"]
ONE = {"target_modules": ["k_proj"]}
KINDS = {
    "plain": {},
    "dora": {"use_dora": True},
    "dora on v": {"use_dora": True, "use_rslora": True, "target_modules": ["v_proj"]},
    "dora on tables": {"use_dora": True, "target_modules": TABLES},
    "dora and biases": {"use_dora": True, "bias": "all"},
    "lora_bias": {"lora_bias": True},
    "all biases": {"bias": "all", **ONE},
    "lora_only biases": {"bias": "lora_only", "lora_bias": True, "target_modules": ["v_proj", "down_proj"]},
    "saved head": {"modules_to_save": ["lm_head"], **ONE},
    "saved embedding": {"modules_to_save": ["embed_tokens"], **ONE},
    "saved tables, kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, **ONE},
    "saved norms": {"modules_to_save": ["input_layernorm", "post_attention_layernorm", "norm"], **ONE},
    "saved projections": {"modules_to_save": ["q_proj", "v_proj", "down_proj"], **ONE},
    "head": {"target_modules": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "both tables": {"target_modules": TABLES},
    "embedding, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [9, 5, 7], **ONE},
    "tokens by table": {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 9]}, **ONE},
    "tokens and saved head": {"trainable_token_indices": [5, 7], "modules_to_save": ["lm_head"], **ONE},
    "velora": {"velora_config": {}},
    "monteclora": {"monteclora_config": {}},
}
PROMPT = [5, 7, 9, *tiny.tokens(30), 9, 7, 5]


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    model = tiny.make_model(folder / "model", tie_word_embeddings=request.param, attention_bias=True, mlp_bias=True)
    # PEFT itself cannot run that one on a tied model.
    kinds = {name: config for name, config in KINDS.items() if not (request.param and name == "tokens and saved head")}
    return model, {name: tiny.make_adapter(model, folder / name, **config) for name, config in kinds.items()}


def test_every_kind_in_one_batch_equals_peft_and_the_base_never_changes(make_engine, saved, backend):
    model, adapters = saved
    engine = make_engine(model, backend=backend, adapters=adapters, max_batch_tokens=100)
    names = [None, *adapters, None]
    base, distances = tiny.oracle(model), {}
    for done in engine.generate([Request(PROMPT, adapter=name) for name in names], **tiny.SCORED):
        distances[done.adapter] = tiny.distance(done, tiny.oracle(model, adapters.get(done.adapter)))
        assert done.adapter is None or tiny.distance(done, base) > 0.05, done.adapter
    assert {name: distance for name, distance in distances.items() if not distance < 1e-3} == {}


@pytest.mark.usefixtures("compiled")
def test_every_kind_has_the_same_bits_alone_in_bfloat16(make_engine, saved):
    model, adapters = saved
    engine = make_engine(model, dtype="bfloat16", adapters=adapters, max_batch_tokens=50)
    for done in engine.generate([Request(PROMPT, adapter=name) for name in adapters], **tiny.SCORED):
        assert tiny.essence(done) == tiny.essence(engine.generate(PROMPT, adapter=done.adapter, **tiny.SCORED))


def test_a_saved_table_that_equals_the_bases_costs_nothing(make_engine, saved):
    model, adapters = saved
    table_bytes = 4 * tiny.VOCABULARY * tiny.SHAPE["hidden_size"]
    assert make_engine(model, adapters={"a": adapters["head"]}).stats()["adapter_bytes"] < table_bytes / 4


def add_tokens(model, folder, words, **config):
    tokenizer, base = tiny.make_tokenizer(), tiny.oracle(model)
    tokenizer.add_tokens(words)
    torch.manual_seed(len(words))
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tiny.make_adapter(base, folder, **config)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "config", [{}, {"modules_to_save": TABLES}, {"trainable_token_indices": [300]}, {"target_modules": TABLES}], ids=str
)
def test_adapters_add_their_own_tokens_at_the_same_ids(make_engine, saved, tmp_path, backend, config):
    model, words = saved[0], {"one": ["<cat>"], "two": ["<dog>", "<bird>"]}
    adapters = {name: add_tokens(model, tmp_path / name, words[name], **config) for name in words}
    engine = make_engine(model, backend=backend, adapters=adapters)
    requests = [Request(f"The {words[name][0]} sleeps", adapter=name, logit_bias={300: 100}) for name in words]
    *tuned, base = engine.generate([*requests, Request("The <cat>", top_logprobs=999)], **tiny.SCORED)
    for done in tuned:
        own = words[done.adapter]
        assert (300 in done.prompt_token_ids, done.text) == (True, own[0] * 12)
        assert tiny.distance(done, tiny.oracle(model, adapters[done.adapter], vocabulary=300 + len(own))) < 1e-3
    assert max(base.prompt_token_ids) < 300 == len(base.top_logprobs[0])
    tiny.assert_equals_peft(base, model)
    with pytest.raises(LorakitError, match="from 0 to 300, not 301"):
        engine.generate([301], adapter="one")


def test_added_tokens_without_rows_are_refused(engine, scratch_adapter):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<cat>"])
    tokenizer.save_pretrained(scratch_adapter)
    with pytest.raises(LorakitError, match="301 tokens, but the adapter has rows for only 300"):
        engine.load_adapter("a", scratch_adapter)


def test_an_adapter_keeps_its_own_template_and_end_tokens_beside_the_base(engine, scratch_adapter):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "<s>Q: {{ messages[-1].content }}\nA:"
    tokenizer.save_pretrained(scratch_adapter)
    (scratch_adapter / "generation_config.json").write_text('{"eos_token_id": [77]}')
    engine.load_adapter("own", scratch_adapter)
    assert engine.render("Hello", adapter="own") == "<s>Q: Hello\nA:"
    requests = [Request("Hello", adapter=name) for name in ("own", "plain", None)]
    own, plain, base = engine.chat(requests, logit_bias={77: 100}, max_tokens=3)
    assert own.prompt_token_ids == tokenizer.encode("<s>Q: Hello\nA:")
    assert plain.prompt_token_ids == base.prompt_token_ids == tokenizer.encode(engine.render("Hello"))
    assert [done.finish_reason for done in (own, plain, base)] == ["stop", "length", "length"]
    assert engine._core.registry.resolve("own").chat_tokenizer.tokenizer is engine.tokenizer
    with pytest.raises(LorakitError, match="differ in tokenizer, chat template"):
        engine.chat("Hello", adapter={"own": 1, "plain": 1})


@pytest.mark.parametrize("lead", [32, 39])
def test_activated_lora_shares_the_bases_prefix_up_to_its_invocation(make_engine, model, tmp_path, backend, lead):
    adapter = tiny.make_adapter(model, tmp_path, alora_invocation_tokens=[3, 4])
    engine = make_engine(backend=backend, adapters={"a": adapter}, max_batch_tokens=25)
    prompt = [3, 4, *tiny.tokens(lead - 2), 3, 4, *tiny.tokens(20, seed=1)]
    settings = tiny.SCORED | {"logit_bias": {3: -100}}
    scored = engine.generate(prompt, adapter="a", **settings)
    tiny.assert_equals_peft(scored, model, adapter)

    engine.clear_cache()
    settings["prompt_logprobs"] = False
    engine.generate(prompt, **settings)
    first, second = (engine.generate(prompt, adapter="a", **settings) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (32, 48)
    assert first.logprobs == pytest.approx(scored.logprobs, abs=1e-4)
    assert tiny.distance(engine.generate(tiny.tokens(20), adapter="a", **tiny.SCORED), tiny.oracle(model)) < 1e-3


def test_a_blend_is_the_weighted_sum_of_the_updates(make_engine, model, adapters, backend):
    blends = [{"plain": 1.0, "wide": 0.5}, {"narrow": -2.0, "wide": 0.25, "plain": 0.5}, {"plain": 0.5}]
    completions = make_engine(backend=backend).generate(
        [Request(PROMPT, adapter=each) for each in blends], **tiny.SCORED
    )
    for blend, completion in zip(blends, completions, strict=True):
        merged, base = tiny.oracle(model), tiny.oracle(model).state_dict()
        for name, weight in blend.items():
            tuned = tiny.oracle(model, adapters[name]).merge_and_unload().state_dict()
            for key, tensor in merged.state_dict().items():
                tensor += weight * (tuned[key] - base[key])
        assert completion.adapter == blend
        assert tiny.distance(completion, merged) < 1e-3 < 0.05 < tiny.distance(completion, tiny.oracle(model))


def test_a_blends_cache_key_is_its_weights_in_any_order(engine):
    blends = [{"plain": 1, "wide": 0.5}, {"wide": 0.5, "plain": 1}, {"plain": 1, "wide": 0.6}, {"plain": 1}, "plain"]
    assert [engine.generate(PROMPT, adapter=each, max_tokens=1).cached_tokens for each in blends] == [0, 32, 0, 0, 32]


@pytest.mark.parametrize(
    ("blend", "message"),
    [
        ({"plain": 1, "dora": 1}, "'dora' has DoRA"),
        ({"saved head": 1}, "modules_to_save"),
        ({"tokens": 1}, "trainable tokens"),
        ({"plain": float("nan")}, "weight of 'plain'"),
        ({}, "at least 1"),
    ],
)
def test_a_blend_refuses_other_kinds_by_name(make_engine, saved, blend, message):
    engine = make_engine(saved[0], adapters={name: saved[1][name] for name in blend})
    with pytest.raises(LorakitError, match=message):
        engine.generate(PROMPT, adapter=blend)


def test_pefts_duplicates_of_a_saved_table_are_dropped(make_engine, saved, tmp_path):
    model, adapters = saved
    copy = shutil.copytree(adapters["saved head"], tmp_path / "copy")
    extras = {
        f"base_model.model.lm_head.{name}.weight": torch.zeros(300, 72)
        for name in ("modules_to_save", "original_module")
    }
    tiny.edit_tensors(copy / "adapter_model.safetensors", lambda tensors: tensors | extras)
    completion = make_engine(model, adapters={"a": copy}).generate(PROMPT, adapter="a", **tiny.SCORED)
    tiny.assert_equals_peft(completion, model, adapters["saved head"])


def test_pissa_is_refused_until_peft_has_converted_it(engine, model, tmp_path):
    from peft import LoraConfig, get_peft_model

    tuned = get_peft_model(tiny.oracle(model), LoraConfig(r=4, init_lora_weights="pissa", task_type="CAUSAL_LM"))
    tuned.peft_config["default"].init_lora_weights = True
    tuned.save_pretrained(tmp_path / "initial")
    tuned.peft_config["default"].init_lora_weights = "pissa"
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    tuned.save_pretrained(tmp_path / "raw")
    with pytest.raises(LorakitError, match="path_initial_model_for_weight_conversion"):
        engine.load_adapter("a", tmp_path / "raw")
    tuned.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    engine.load_adapter("a", tmp_path / "converted")
    assert tiny.distance(engine.generate(PROMPT, adapter="a", **tiny.SCORED), tuned.eval()) < 1e-3
