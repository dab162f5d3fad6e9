"""Which tokenizer, chat template and end tokens a request gets."""

import io
import json
import shutil

import pytest
import sentencepiece
import tiny
from text.chat_tokenizers import oracle, say, tool
from transformers import AutoTokenizer

from lorakit import LorakitError

NAMED = {"default": "Plain " + tiny.TEMPLATE, "tool_use": "{{ tools | tojson }}" + tiny.TEMPLATE, "rag": "Unused"}
ASK = [say("Hello")]


def save_tokenizer(folder, template=tiny.TEMPLATE, special=None, **options):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_special_tokens(special or {})
    tokenizer.save_pretrained(folder, **options)
    return tokenizer


@pytest.fixture
def scratch_model(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.mark.parametrize("in_settings", [False, True])
@pytest.mark.parametrize("default", [NAMED["default"], tiny.TEMPLATE], ids=["its own", "the base's"])
def test_an_adapters_named_templates_are_chosen_as_in_transformers(engine, scratch_adapter, default, in_settings):
    named = NAMED | {"default": default}
    save_tokenizer(scratch_adapter, None if in_settings else named)
    if in_settings:
        listed = [{"name": name, "template": source} for name, source in named.items()]
        tiny.edit_json(scratch_adapter / "tokenizer_config.json", chat_template=listed)
    engine.load_adapter("own", scratch_adapter)
    saved = AutoTokenizer.from_pretrained(scratch_adapter)
    for tools in (None, [tool()]):
        assert engine.render(ASK, adapter="own", tools=tools) == oracle(saved, ASK, tools)


def test_the_bases_named_templates_reach_an_adapter_with_only_a_tokenizer(make_engine, scratch_model, scratch_adapter):
    saved = save_tokenizer(scratch_model, NAMED)
    save_tokenizer(scratch_adapter, None, {"pad_token": "[PAD]"})
    engine = make_engine(scratch_model, adapters={"own": scratch_adapter})
    for adapter in (None, "own"):
        for tools in (None, [tool()]):
            assert engine.render(ASK, adapter=adapter, tools=tools) == oracle(saved, ASK, tools)


def test_named_templates_without_a_default_say_so(engine, scratch_adapter):
    save_tokenizer(scratch_adapter, {"tool_use": NAMED["tool_use"]})
    engine.load_adapter("own", scratch_adapter)
    with pytest.raises(LorakitError, match="named tool_use, and none is the default"):
        engine.render(ASK, adapter="own")


def stops_at(engine, token, **settings):
    return engine.generate("Hello", logit_bias={token: 100}, max_tokens=2, **settings).finish_reason == "stop"


@pytest.mark.parametrize("config", ["generation_config.json", "config.json"])
def test_the_tokenizers_end_token_stops_beside_the_configs(make_engine, scratch_model, config):
    tiny.edit_json(scratch_model / "generation_config.json", eos_token_id=None)
    tiny.edit_json(scratch_model / config, eos_token_id=77)
    engine = make_engine(scratch_model)
    assert [stops_at(engine, token) for token in (77, tiny.END, 78)] == [True, True, False]


def test_an_adapters_end_token_stops_beside_its_configs(engine, scratch_adapter):
    save_tokenizer(scratch_adapter, special={"eos_token": "<s>"})
    (scratch_adapter / "generation_config.json").write_text('{"eos_token_id": 77}')
    engine.load_adapter("own", scratch_adapter)
    assert [stops_at(engine, token, adapter="own") for token in (77, 0, tiny.END)] == [True, True, False]
    assert not stops_at(engine, 0)


def test_a_pad_token_without_a_row_harms_only_a_prompt_that_holds_it(engine, model, scratch_adapter):
    save_tokenizer(scratch_adapter, special={"pad_token": "[PAD]"})
    engine.load_adapter("own", scratch_adapter)
    tiny.assert_equals_peft(engine.generate("Hello", adapter="own", **tiny.SCORED), model, scratch_adapter)
    answer = engine.chat("Hello", adapter="own", json_schema={"type": "boolean"})
    assert json.loads(answer.text) in (True, False)
    with pytest.raises(LorakitError, match=r"holds '\[PAD\]', which is in the tokenizer but not in the model"):
        engine.chat("Hello [PAD]", adapter="own")


@pytest.mark.parametrize(("role", "template"), [("eos_token", tiny.TEMPLATE), ("sep_token", "<new>" + tiny.TEMPLATE)])
def test_a_token_without_a_row_that_every_chat_needs_is_refused(engine, scratch_adapter, role, template):
    save_tokenizer(scratch_adapter, template, {role: "<new>"})
    with pytest.raises(LorakitError, match="none for '<new>'") as refusal:
        engine.load_adapter("own", scratch_adapter)
    assert str(scratch_adapter) not in refusal.value.public_message


def save_sentencepiece(folder):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.TEXT]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=tiny.VOCABULARY,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())


def test_a_sentencepiece_file_alone_is_a_tokenizer(make_engine, engine, scratch_model, scratch_adapter):
    expected = save_sentencepiece(scratch_model).encode("the lazy dog")
    assert make_engine(scratch_model).generate("the lazy dog", max_tokens=1).prompt_token_ids == expected
    save_sentencepiece(scratch_adapter)
    engine.load_adapter("own", scratch_adapter)
    assert engine.generate("the lazy dog", adapter="own", max_tokens=1).prompt_token_ids == expected


def test_a_damaged_sentencepiece_file_is_named_as_the_cause(engine, scratch_adapter):
    save_sentencepiece(scratch_adapter)
    (scratch_adapter / "tokenizer.model").write_bytes(b"version https://git-lfs")
    with pytest.raises(LorakitError, match="not a SentencePiece model"):
        engine.load_adapter("own", scratch_adapter)
