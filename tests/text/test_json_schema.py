"""Answers fit their schema, as jsonschema judges, whatever else the engine does."""

import datetime
import json
import re
import shutil
import subprocess
import sys
import threading
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import tiny

from lorakit import Engine, LorakitError, Request
from lorakit.text import sandbox
from lorakit.text.grammars.grammar import Grammar, GrammarCompiler

WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


PETS = {"type": "array", "items": record(pet=WORD, kind={"enum": ["the dog", "the fox"]}), "minItems": 3, "maxItems": 4}
SCHEMAS = [
    PETS,
    record(day={"type": "string", "format": "date"}, code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    record(uniqueItems={"const": {"not": "naïve 日本語 🙂 </s>"}}) | {"title": "Keywords as names", "x-note": 1},
    {"type": "integer", "exclusiveMinimum": -40, "maximum": 300, "multipleOf": 7},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": ["null", "boolean"]}], "items": False},
    {"$defs": {"a/b": DIGIT}, "anyOf": [{"$ref": "#/$defs/a~1b"}, WORD]},
    {"type": "array", "items": [WORD, DIGIT], "additionalItems": False},
    {"allOf": [{"type": "string", "minLength": 2}, WORD]},
    {"anyOf": [{"type": "null"}, record(next={"$ref": "#"})]},
    {"type": "object", "patternProperties": {"^[a-c]$": DIGIT}, "additionalProperties": False, "maxProperties": 2},
]


def assert_fits(completion, schema):
    assert completion.finish_reason == "stop"
    draft = jsonschema.Draft7Validator if "additionalItems" in schema else jsonschema.Draft202012Validator
    draft(schema, format_checker=jsonschema.FormatChecker()).validate(json.loads(completion.text))


@pytest.fixture(scope="module")
def engine(model, adapters):
    with Engine(model, device="cpu", speculative="off", adapters=adapters) as engine:
        yield engine


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_answers_fit(engine, schema):
    requests = [
        Request("Greedy"),
        Request("As text", json_schema=json.dumps(schema), adapter="plain"),
        Request("Narrowed", temperature=1, top_k=3, top_p=0.5, min_p=0.2, seed=0, adapter={"wide": 1, "narrow": 1}),
        Request("Pushed", logit_bias={tiny.END: 1e9, 0: 1e9}, repetition_penalty=2, frequency_penalty=1),
        *(Request("Sampled", temperature=2, seed=seed) for seed in range(4)),
    ]
    for completion in engine.chat(requests, json_schema=schema):
        assert_fits(completion, schema)


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.25},
        {"minimum": -1.5, "exclusiveMaximum": -1},
        {"allOf": [{"exclusiveMinimum": 7.0}, {"exclusiveMaximum": 7.5}]},
    ],
)
def test_an_open_bound_is_never_the_answer(engine, bounds):
    schema = {"type": "number", **bounds}
    assert_fits(engine.generate("Hello", json_schema=schema, logit_bias={tiny.END: 100}), schema)


def test_neighbours_are_free_and_scores_stay_raw(engine, model):
    settings = {"max_tokens": 12, "logprobs": True, "prompt_logprobs": True}
    bound, free = engine.generate([Request("Hello", json_schema=PETS), Request("Hello")], **settings)
    assert (bound.text.lstrip()[0], bound.finish_reason) == ("[", "length")
    assert tiny.essence(free) == tiny.essence(engine.generate("Hello", **settings))
    tiny.assert_equals_peft(bound, model)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.5}, {"temperature": 1.5, "top_k": 20, "top_p": 0.8}])
def test_a_valid_start_is_the_one_that_the_model_draws_alone(engine, settings):
    """A mask would change what top_k and top_p keep, even where the model's own choice fits."""
    digits = {token: 5 for text in "123456789" for token in engine.tokenizer.encode(text)}
    requests = [Request(tiny.tokens(4, seed), seed=seed) for seed in range(40)]
    settings = settings | {"logit_bias": digits, "max_tokens": 3}
    free = engine.generate(requests, **settings)
    bound = engine.generate(requests, json_schema={"type": "integer"}, **settings)
    valid = [index for index, done in enumerate(free) if re.fullmatch("[1-9]{3}", done.text)]
    assert valid
    assert [bound[index].token_ids for index in valid] == [free[index].token_ids for index in valid]


def test_a_model_that_loves_white_space_still_ends(engine):
    bias = {token: 100 for text in " \n\t" for token in engine.tokenizer.encode(text)}
    assert_fits(engine.generate("Hello", json_schema=record(a=DIGIT), logit_bias=bias), record(a=DIGIT))


@pytest.mark.parametrize("drafter", ["ngram", "model"])
@pytest.mark.usefixtures("compiled")
def test_drafts_and_preemption_change_no_bit(engine, make_engine, draft_model, drafter):
    requests = [
        Request(tiny.tokens(20), adapter="plain"),
        Request(tiny.tokens(33, 1), temperature=0.8, top_p=0.9, seed=3),
        Request(tiny.tokens(5, 2), presence_penalty=0.4, repetition_penalty=1.1),
    ]
    bias = {token: -100 for text in " \n\t\r" for token in engine.tokenizer.encode(text)}
    settings = {"json_schema": PETS, "logprobs": True, "logit_bias": bias}
    speculative = draft_model if drafter == "model" else drafter
    crowded = make_engine(speculative=speculative, speculative_tokens=5, kv_cache_tokens=256)
    completions = crowded.generate(requests, **settings)
    assert list(map(tiny.essence, completions)) == list(map(tiny.essence, engine.generate(requests, **settings)))
    for completion in completions:
        assert_fits(completion, PETS)
    stats = crowded.stats()
    accepted, proposed = (sum(each[name] for each in stats["drafts"].values()) for name in ("accepted", "proposed"))
    assert (0 < accepted < proposed, stats["preemptions"] > 0) == (True, True)
    tiny.assert_nothing_held(crowded)


def test_a_draft_model_guesses_within_the_grammar(make_engine, model):
    engine = make_engine(model, speculative=model, speculative_tokens=4)
    assert_fits(engine.generate("Hello", json_schema=PETS), PETS)
    (drafts,) = engine.stats()["drafts"].values()
    assert drafts["accepted"] == drafts["proposed"] > 0


def test_an_adapter_uses_its_own_added_tokens_and_end_token(make_engine, model, tmp_path):
    tokenizer, base = tiny.make_tokenizer(), tiny.oracle(model, vocabulary=304)
    tokenizer.add_tokens(["meow"])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tiny.make_tuned(base).save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 301}')
    engine, schema = make_engine(adapters={"cat": tmp_path}), {"type": "string", "maxLength": 8}
    # 302 is a row without a token, and END ends only the base's answers.
    own = Request("Hello", adapter="cat", logit_bias={300: 100, 301: 200, 302: 300, tiny.END: 300})
    cat, plain = engine.generate([own, Request("Hello")], json_schema=schema)
    assert (cat.text.strip(), cat.token_ids[-1]) == ('"meowmeow"', 301)
    assert_fits(plain, schema)
    assert plain.token_ids[-1] == tiny.END


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "must be a JSON object"),
        ([WORD], "of type list"),
        ({"const": float("nan")}, "must be a JSON object"),
        ({"const": "\ud83d"}, "lone surrogate"),
        ({"enum": list(range(30_000))}, "may have 100000"),
        (nested(64), "nested more than 64"),
        ("[" * 100_000, "must be a JSON object"),
        ({"type": "text"}, "Invalid type"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "Unsatisfiable"),
        ({"oneOf": [WORD, {"type": "string"}]}, "oneOf.*anyOf"),
        ({"$ref": "#"}, "no value fits"),
        ({"$ref": "other.json"}, "Only pointers"),
        ({"$ref": "#/$defs/lost"}, "points at nothing"),
        (record(a={"maxlength": 3}), "'maxlength' at #/properties/a.*Did you mean 'maxLength'"),
        ({"items": {"anyOf": [{"uniqueItems": True}]}}, "'uniqueItems' at #/items/anyOf/0"),
        ({"$ref": "#/x-hidden", "x-hidden": {"not": {}}}, "'not' at #/x-hidden"),
        ({"prefixItems": [WORD], "additionalItems": False}, "two ways to write a tuple"),
        ({"items": WORD, "additionalItems": False}, "needs a list in items"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"enum": [[2**70]]}, "beyond 2"),
    ],
    ids=lambda value: str(value)[:24].encode("ascii", "replace").decode(),
)
def test_a_bad_schema_is_refused_before_any_step(engine, schema, message):
    steps = engine.stats()["steps"]
    with pytest.raises(LorakitError, match=f"Item 1 of the batch: json_schema .*{message}"):
        engine.generate(["Fine", Request("Hello", json_schema=schema)])
    assert engine.stats()["steps"] == steps


def test_a_small_schema_that_unfolds_to_gigabytes_is_refused(engine, monkeypatch):
    monkeypatch.setattr(sandbox, "_MOST_SECONDS", 0.3)
    choices = [{"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]} for index in range(40)]
    with pytest.raises(LorakitError, match=r"json_schema cannot be compiled: it (runs for|needs) more than"):
        engine.generate("Hello", json_schema={"allOf": choices})
    assert_fits(engine.generate("Hello", json_schema=WORD), WORD)


def test_references_are_not_unfolded(engine):
    links = [{"$ref": f"#/$defs/{index}", "type": "object"} for index in range(25)]
    definitions = {str(index): record(a=link, b=link) for index, link in enumerate(links[1:])} | {"24": {}}
    no_space = {token: -100 for text in " \n\t\r" for token in engine.tokenizer.encode(text)}
    done = engine.generate("Hello", json_schema={"$defs": definitions, **links[0]}, logit_bias=no_space, max_tokens=6)
    assert done.text in ('{"a":{', '{"b":{')


def test_pydantics_schemas_work_as_they_come(engine):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = pydantic.Field(ge=1, le=9, description="Left")
        model_config = {"extra": "forbid"}

    class Dog(Cat):
        kind: Literal["dog"]
        born: datetime.date | None = None

    pets = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    requests = [Request("Hello", seed=seed) for seed in range(8)]
    completions = engine.generate(requests, json_schema=pets.json_schema(), temperature=3)
    assert {pets.validate_json(done.text).kind for done in completions} == {"cat", "dog"}


def test_a_schema_needs_an_end_token(engine, make_engine, model, tmp_path):
    with pytest.raises(LorakitError, match="ignore_eos is set"):
        engine.generate("Hello", json_schema=WORD, ignore_eos=True)
    folder = shutil.copytree(model, tmp_path / "model")
    for name, key in (
        ("config", "eos_token_id"),
        ("generation_config", "eos_token_id"),
        ("tokenizer_config", "eos_token"),
    ):
        tiny.edit_json(folder / f"{name}.json", **{key: None})
    with pytest.raises(LorakitError, match="the model has none"):
        make_engine(folder).generate("Hello", json_schema=WORD)


def test_a_grammar_that_fails_midway_fails_alone(engine, monkeypatch):
    advance = Grammar.advance
    monkeypatch.setattr(Grammar, "advance", lambda grammar, token: advance(grammar, 0))
    failed, other = engine.generate([Request("Hello", json_schema=PETS), Request("Hello")], max_tokens=5)
    assert (failed.finish_reason, other.finish_reason) == ("error", "length")
    assert "cannot go on within its schema" in failed.error
    tiny.assert_nothing_held(engine)


def test_steps_go_on_while_a_schema_compiles(engine, monkeypatch):
    compile_, answers = GrammarCompiler.compile, []

    def compile_slowly(*arguments):
        other = threading.Thread(target=lambda: answers.append(engine.generate("Meanwhile", max_tokens=3)))
        other.start()
        other.join(30)
        assert answers
        return compile_(*arguments)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    assert_fits(engine.generate("Hello", json_schema=WORD), WORD)
    assert len(answers) == 1


def test_llguidance_is_imported_on_first_use():
    code = "import sys, lorakit.text.grammars.grammar; assert 'llguidance' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
