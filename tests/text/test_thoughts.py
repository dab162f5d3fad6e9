"""Thoughts through an engine. A random model does not think, so its wishes are scripted or biased."""

import json
import re
import shutil

import pytest
import tiny
from scripting import script_answers
from text.callers import TRL_TEMPLATES, Caller, tool
from text.chat_tokenizers import byte_level
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lorakit import Engine, Request

TEMPLATE = (
    "{% if tools %}<s>{{ tools | tojson }}</s>{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}{% for call in message.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ opening }}{% endif %}{# MARKERS #}"
)
TAGS = ["<think>", "</think>"]
CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
# Each has what comes before a thought, what comes between it and the answer, and the special tokens.
KINDS = {
    "spelt": ("<think>", "</think>", []),
    "added": ("<think>\n", "\n</think>\n\n", []),
    "special": ("<think>", "</think>\n", TAGS),
    "sentencepiece": ("[THINK]", "[/THINK]", ["[THINK]", "[/THINK]"]),
    "gemma": ("<|channel>thought\n", "\n<channel|>", ["<|channel>", "<channel|>"]),
    "channels": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", CHANNELS),
}
SEVEN = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
CLOCK = {"type": "function", "function": {"name": "clock"}}
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
CONSTRAINTS = [
    ({"json_schema": SEVEN}, '{"n": 7}'),
    ({"choice": ["yes", "no"]}, "yes"),
    ({"regex": "[a-z]{3}"}, "yes"),
]


def sentencepiece():
    pieces = ["▁", "▁a", "▁y", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "y")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def tokenizer_of(kind):
    # These merges make tokens that lie across the edges of a marker.
    backend = sentencepiece() if kind == "sentencepiece" else byte_level([(">", "{"), (".", "<"), ("Ċ", "Ċ")])
    opening, closing, special = KINDS[kind]
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens(TAGS if kind == "added" else [])
    template = TEMPLATE.replace("MARKERS", opening + closing)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    model = tiny.make_model(tmp_path_factory.mktemp("thoughts"), vocab_size=360, eos_token_id=None)
    made = {}
    for kind in KINDS:
        made[kind] = shutil.copytree(model, model.with_name(f"{model.name}-{kind}"))
        tokenizer_of(kind).save_pretrained(made[kind])
    return made


@pytest.fixture(scope="module")
def engines(folders):
    options = {"device": "cpu", "speculative": "ngram", "speculative_tokens": 6}
    made = {kind: Engine(folder, **options) for kind, folder in folders.items()}
    yield made
    for engine in made.values():
        engine.close()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def wish(monkeypatch):
    """Makes every model want to write this text, and then to end."""

    def wish(tokenizer, text):
        script = [*tokenizer.encode(text), tokenizer.eos_token_id]
        script_answers(monkeypatch, script)
        return script

    return wish


@pytest.fixture
def say(engines, wish):
    """Checks that a stream adds up to the plain answer."""

    def say(kind, text, messages="Hello", unchanged=True, opening="", **settings):
        engine = engines[kind]
        script = wish(engine.tokenizer, text)
        settings = {"max_tokens": 200, "chat_template_kwargs": {"opening": opening}} | settings
        plain = engine.chat(messages, **settings)
        deltas = list(engine.chat(messages, stream=True, **settings))
        assert "".join(delta.reasoning for delta in deltas) == (plain.reasoning or "")
        assert "".join(delta.text for delta in deltas) == plain.text == "".join(plain.token_texts)
        pieces = [piece["function"] for delta in deltas for piece in delta.tool_calls]
        for key in ("name", "arguments"):
            whole = "".join(call["function"][key] for call in plain.tool_calls)
            assert "".join(piece.get(key, "") for piece in pieces) == whole
        if unchanged:
            assert plain.token_ids == script
        return plain

    return say


def thinking(kind, thought, answer):
    opening, closing, _ = KINDS[kind]
    return opening + thought + closing + answer


@pytest.mark.parametrize(("settings", "answer"), [({}, "Blåbær"), *CONSTRAINTS])
def test_the_answer_is_bound_only_after_the_thought(say, kind, settings, answer):
    written = thinking(kind, "Hmm, {så}.", answer)
    done = say(kind, written, logprobs=True, **settings)
    assert (done.reasoning, done.text, done.finish_reason) == ("Hmm, {så}.", answer, "stop")
    assert len(done.logprobs) == len(done.token_texts) == len(done.token_ids)

    opening = KINDS[kind][0]
    done = say(kind, written.removeprefix(opening), opening=opening, **settings)
    assert (done.reasoning, done.text) == ("Hmm, {så}.", answer)


@pytest.mark.parametrize(("settings", "answer"), CONSTRAINTS)
def test_guesses_may_run_across_the_end_of_the_thought(say, kind, settings, answer):
    written = thinking(kind, "It is plain to see.", answer)
    done = say(kind, written, messages=f"Say: {written}", **settings)
    assert (done.reasoning, done.text) == ("It is plain to see.", answer)
    assert done.drafted


@pytest.mark.parametrize("wanted", ["{opening}Hmm.", "{opening}Hmm.{closing}Well", "{half}?", "\n?", "Well"])
@pytest.mark.parametrize("choice", ["only", " only"])
def test_a_model_that_would_give_no_valid_answer_is_led_to_one(say, kind, wanted, choice):
    opening, closing, _ = KINDS[kind]
    text = wanted.format(opening=opening, closing=closing, half=opening[:3])
    done = say(kind, text, unchanged=False, choice=[choice])
    assert (done.text, done.finish_reason) == (choice, "stop")
    assert done.reasoning == ("Hmm." if "Hmm" in wanted else None)


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_call_in_a_thought_is_no_call(say, kind, choice):
    thought = f"No <tool_call> is needed, not even {CALL}"
    done = say(kind, thinking(kind, thought, "Hello"), tools=[CLOCK], tool_choice=choice)
    assert (done.reasoning, done.text, done.tool_calls) == (thought, "Hello", [])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_may_follow_a_thought(say, kind, choice):
    written = thinking(kind, "I need the time.", CALL).replace("<|channel|>final<|message|>", "")
    done = say(kind, written, tools=[CLOCK], tool_choice=choice)
    assert (done.reasoning, done.text) == ("I need the time.", "")
    assert [call["function"]["name"] for call in done.tool_calls] == ["clock"]


@pytest.fixture(scope="module")
def any_template(tmp_path_factory):
    """An engine whose tokenizer has the markup of every syntax of calls, as special tokens."""
    folder = tiny.make_model(
        tmp_path_factory.mktemp("real"), vocab_size=360, eos_token_id=None, max_position_embeddings=4096
    )
    Caller(TEMPLATE).tokenizer.save_pretrained(folder)
    with Engine(folder, device="cpu") as engine:
        yield engine


@pytest.mark.parametrize(
    ("name", "opening", "closing", "header"),
    [
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
        ("gemma4", "<|channel>thought\n", "\n<channel|>", ""),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]", ""),
        ("qwen3_5_think", "", "\n</think>\n\n", ""),
    ],
)
def test_a_family_thinks_and_calls_in_its_own_syntaxes(any_template, wish, name, opening, closing, header):
    engine = any_template
    template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    engine.tokenizer.chat_template = template
    tools = [
        tool("look", {"n": {"const": 7, "type": "integer"}}, strict=True, required=["n"], additionalProperties=False)
    ]
    call = Caller(template).written([("look", {"n": 7})], tools)
    thought = f"I could write {call} here."

    def chat(answer, **settings):
        wish(engine.tokenizer, opening + thought + closing + answer)
        done = engine.chat("Hello", tools=tools, parallel_tool_calls=False, max_tokens=400, **settings)
        assert (done.reasoning, done.finish_reason) == (thought, "stop")
        return done.text, [json.loads(made["function"]["arguments"]) for made in done.tool_calls]

    assert chat(call) == ("", [{"n": 7}])
    assert chat(call, tool_choice="required") == ("", [{"n": 7}])
    assert chat(f"{header}Hi") == ("Hi", [])
    assert chat(f"{header}Hi", tool_choice="required") == ("", [{"n": 7}])
    assert chat(f"{header}7", json_schema={"const": 7}) == ("7", [])


def test_a_draft_model_guesses_freely_inside_a_thought(folders, wish):
    with Engine(folders["added"], device="cpu", speculative=str(folders["added"]), speculative_tokens=4) as engine:
        script = wish(engine.tokenizer, thinking("added", "It is plain to see.", '{"n": 7}'))
        done = engine.chat("Hello", json_schema=SEVEN, chat_template_kwargs={"opening": ""})
    assert (done.token_ids, done.text) == (script, '{"n": 7}')
    assert sum(index < done.reasoning_tokens for index in done.drafted) > 10


def test_an_unfinished_thought_stays_a_thought(say):
    done = say("added", "<think>Let me see", unchanged=False, max_tokens=7, json_schema=SEVEN)
    assert (done.reasoning, done.text, done.finish_reason, done.reasoning_tokens) == ("Let me", "", "length", 7)
    done = say("added", "<think>Let me see", tools=[CLOCK])
    assert (done.reasoning, done.text, done.finish_reason) == ("Let me see", "", "stop")


def test_a_thought_that_the_template_closed_stays_closed(say):
    closed = "<think>\n\n</think>\n\n"
    assert say("added", "<think>A", opening=closed).text == "<think>A"
    assert say("added", "<think>A", unchanged=False, opening=closed, choice=["B"]).reasoning_tokens == 0


@pytest.mark.parametrize(
    ("prefill", "written", "reasoning", "text"),
    [
        ("<think>Let me", " see.</think>yes", " see.", "yes"),
        ("<think>", "Hmm.</think>yes", "Hmm.", "yes"),
        ("<think>Hmm.</think>", "\n\nyes", None, "yes"),
        ("<think>Hmm.</think>It is", " <think>", None, " <think>"),
        ("The tag <think> is", " a tag</think>", None, " a tag</think>"),
        ("", "<think>Hmm.</think>yes", "Hmm.", "yes"),
    ],
)
def test_a_prefilled_turn_goes_on_where_it_stands(say, prefill, written, reasoning, text):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": prefill}]
    done = say("added", written, messages, continue_final_message=True)
    assert (done.reasoning, done.text) == (reasoning, text)


def test_a_thought_can_be_continued_though_the_template_has_no_field_for_it(say, engines):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "reasoning": "Let me"}]
    done = say("added", " see.</think>yes", messages, continue_final_message="reasoning", choice=["yes"])
    assert (done.reasoning, done.text) == (" see.", "yes")
    assert engines["added"].tokenizer.decode(done.prompt_token_ids).endswith("assistant\n<think>\nLet me")


def test_raw_text_and_a_pattern_that_spells_the_thought_keep_it_in_the_text(say, engines):
    written = "<think>A</think>7"
    assert say("added", written, regex=r"<think>[A-Z]</think>\d").text == written
    done = engines["added"].generate("Hello", max_tokens=20)
    assert (done.text, done.reasoning) == (written, None)


@pytest.mark.parametrize("kind", ["added", "channels"])
def test_any_seeded_answer_is_valid_and_the_same_with_speculation_and_preemption(folders, engines, kind):
    opening, closing, _ = KINDS[kind]
    tokenizer = engines[kind].tokenizer
    bias = dict.fromkeys([*tokenizer.encode(opening + closing + " \n"), tokenizer.eos_token_id], 3)
    requests = [
        Request("Hello", seed=seed, chat_template_kwargs={"opening": opening * (seed % 3 > 0)}, **settings)
        for seed in range(8)
        for settings, _ in CONSTRAINTS
    ]
    settings = {"temperature": 1, "logit_bias": bias, "max_tokens": 130}
    guessed = engines[kind].chat(requests, **settings)
    with Engine(folders[kind], device="cpu", kv_cache_tokens=256, speculative="off") as engine:
        preempted = engine.chat(requests, **settings)
        assert engine.stats()["preemptions"]
    assert [done.token_ids for done in guessed] == [done.token_ids for done in preempted]

    ended = [done for done in guessed if done.finish_reason != "length"]
    assert sum(bool(done.reasoning) for done in ended) > 8
    for index, done in enumerate(guessed):
        if done in ended and index % 3 == 0:
            assert json.loads(done.text) == {"n": 7}
        elif done in ended:
            assert re.fullmatch("yes|no" if index % 3 == 1 else "[a-z]{3}", done.text)
