"""Calls of tools, in each format. A random model has no wish to call, so tests force it, or script its answer."""

import decimal
import json
import pathlib
import shutil
from random import Random
from typing import Literal

import jsonschema
import pydantic
import pytest
import tiny
from scripting import script_answers
from text.callers import TRL_TEMPLATES
from transformers.utils import get_json_schema

from lorakit import Engine, LorakitError, Request
from lorakit.text.parsers.detection import SYNTAXES

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
HERMES = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
LLAMA = '{"name": "NAME", "parameters": ARGUMENTS}'
# The markup's tokens may be absent, added or special.
KINDS = {
    "hermes-spelt": (HERMES, [], []),
    "hermes-added": (HERMES, ["<tool_call>", "</tool_call>", "<think>"], []),
    "hermes-special": (HERMES, ["<think>"], ["<tool_call>", "</tool_call>"]),
    "llama": (LLAMA, ["<think>"], ["<|python_tag|>"]),
}


def make_template(call):
    call = call.replace("NAME", "{{ call.function.name }}").replace(
        "ARGUMENTS", "{{ call.function.arguments|tojson }} "
    )
    return (
        "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
        "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}"
        "{% for call in message.tool_calls %}" + call + "{% endfor %}</s>{% endfor %}<s>assistant\n"
    )


def _engine_with_all_markup(folder):
    model = tiny.make_model(folder, vocab_size=352, max_position_embeddings=4096)
    tokenizer = tiny.make_tokenizer()
    markup = {token for syntax in SYNTAXES for token in syntax.markup_tokens}
    tokenizer.add_tokens(sorted(markup | {"<|channel>", "<channel|>", "[THINK]", "[/THINK]"}), special_tokens=True)
    tokenizer.save_pretrained(model)
    return Engine(model, device="cpu", speculative="ngram", speculative_tokens=3, prefix_caching=True)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    model, made = tiny.make_model(tmp_path_factory.mktemp("tools"), vocab_size=304), {}
    for kind, (call, added, special) in KINDS.items():
        tokenizer, folder = tiny.make_tokenizer(), shutil.copytree(model, model.with_name(f"{model.name}-{kind}"))
        tokenizer.add_tokens(added)
        tokenizer.add_tokens(special, special_tokens=True)
        tokenizer.chat_template = make_template(call)
        tokenizer.save_pretrained(folder)
        made[kind] = Engine(folder, device="cpu", speculative="ngram", speculative_tokens=3)
    made["any"] = _engine_with_all_markup(tmp_path_factory.mktemp("syntaxes"))
    yield made
    for engine in made.values():
        engine.close()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def say(engines, monkeypatch):
    """Chat with a model that wants to give these pieces of text and then end. Checks that a stream agrees."""

    def say(kind, *pieces, unchanged=False, **settings):
        engine = engines[kind]
        script = [token for piece in pieces for token in engine.tokenizer.encode(piece)]
        script_answers(monkeypatch, [*script, tiny.END])
        settings = {"tools": TOOLS, "max_tokens": 300} | settings
        plain, deltas = engine.chat("Hello", **settings), list(engine.chat("Hello", stream=True, **settings))
        assert "".join(delta.text for delta in deltas) == plain.text == "".join(plain.token_texts)
        assert texts_of(deltas[-1].completion) == texts_of(plain)
        call_pieces = [piece for delta in deltas for piece in delta.tool_calls]
        if plain.finish_reason == "length":  # the start of a call that was cut off has been sent
            call_pieces = [piece for piece in call_pieces if piece["index"] < len(plain.tool_calls)]
        streamed = [piece["function"]["arguments"] for piece in call_pieces]
        assert "".join(streamed) == "".join(arguments for _, arguments in texts_of(plain))
        if unchanged:
            assert plain.token_ids == [*script, tiny.END]
        return plain

    return say


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


def texts_of(completion):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in completion.tool_calls]


def calls_of(completion):
    return [(name, json.loads(arguments)) for name, arguments in texts_of(completion)]


def written(kind, name="weather", arguments='{"city": "Oslo"}'):
    return KINDS[kind][0].replace("NAME", name).replace("ARGUMENTS", arguments)


OSLO = ("weather", {"city": "Oslo"})


def test_a_call_that_lacks_a_required_key_is_led_straight_to_it(say, kind):
    schema = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    schema |= {"maxProperties": 3, "additionalProperties": {"const": "Ø"}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}
    own = written(kind, arguments='{\t\t"töwn"  : "Ø"}')
    done = say(kind, "\n\n\t", own, tools=[tool], parallel_tool_calls=False)
    ((_, arguments),) = calls_of(done)
    assert list(arguments.items())[:2] == [("töwn", "Ø"), ("city", "Oslo")]


@pytest.mark.parametrize("choice", ["auto", "required", WEATHER])
def test_a_call_is_read_and_kept_out_of_the_text(say, kind, choice):
    done = say(kind, written(kind), tool_choice=choice, stop=["Oslo"])
    assert (done.text, calls_of(done), done.finish_reason) == ("", [OSLO], "stop")


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize("text", ["", "1 <think> < 2 <tool 🙂\n", '{"name": "Ada"}', '{"name": "we', "Ends in <tool_"])
def test_an_answer_without_a_call_is_untouched(say, kind, choice, text):
    done = say(kind, text, tool_choice=choice)
    assert (done.text, done.tool_calls, done.finish_reason) == (text, [], "stop")


def test_a_stop_string_still_ends_text(say, kind):
    assert say(kind, "One. Two", stop=".").text == "One"


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "llama"])
def test_hermes_calls_may_follow_text_and_each_other(say, kind):
    tricky = written(kind, arguments='{"city": "</tool_call>}日本"}').split("_", 2)
    pieces = "Let me <think> now.", "_".join(tricky[:2]), "_" + tricky[2], "\n", written(kind, "clock", "{}")
    done = say(kind, *pieces)
    assert (done.text, calls_of(done)) == (pieces[0], [("weather", {"city": "</tool_call>}日本"}), ("clock", {})])
    assert len({call["id"] for call in done.tool_calls}) == 2
    assert len(say(kind, *pieces, parallel_tool_calls=False).tool_calls) == 1
    assert calls_of(say(kind, "So <tool", written(kind).removeprefix("<tool"))) == [OSLO]


def test_an_added_token_may_be_part_of_an_argument(say, kind):
    done = say(kind, written(kind, arguments='{"city": "<think>"}'), tools=[strict(WEATHER)], unchanged=True)
    assert calls_of(done) == [("weather", {"city": "<think>"})]


def test_llamas_other_spellings(say):
    for text in ("<|python_tag|>" + written("llama"), '{"type": "function", ' + written("llama")[1:]):
        done = say("llama", text)
        assert (done.text, calls_of(done)) == ("", [OSLO])
    quoted = say("llama", "I could say ", written("llama"))
    assert (quoted.text, quoted.tool_calls) == ("I could say " + written("llama"), [])


def test_none_forbids_a_call(say, kind):
    done = say(kind, written(kind), tool_choice="none")
    assert done.tool_calls == []
    assert not done.text.startswith(("<tool_call>", '{"name": "weather", "parameters":'))


def test_a_call_must_fit_its_schema_only_if_it_is_strict_or_forced(say, kind):
    unfit = written(kind, arguments='{"town": 7}')
    assert calls_of(say(kind, unfit)) == [("weather", {"town": 7})]
    for settings in ({"tools": [strict(WEATHER)]}, {"tool_choice": WEATHER}):
        ((name, arguments),) = calls_of(say(kind, unfit, **settings))
        assert name == "weather"
        jsonschema.validate(arguments, CITY)


def any_spelling(random, value):
    """As JSON, with its keys in any order, in any ordinary spacing."""
    if isinstance(value, dict):
        keys = random.sample(list(value), len(value))
        value = {key: json.loads(any_spelling(random, value[key])) for key in keys}
    style = random.choice([{}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}, {"indent": 2}])
    return json.dumps(value, **style)


@pytest.mark.parametrize("seed", range(6))
def test_a_valid_call_comes_through_in_any_order_and_spacing(say, kind, seed):
    random = Random(f"{kind}{seed}")
    word = {"type": "string"}
    parameters = {"properties": {"city": word, "unit": word, "day": word}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "w", "parameters": parameters, "strict": seed % 2 == 0}}
    arguments = {"city": "Oslo", "day": "Mon", "unit": "C"}

    def space():
        return random.choice(["", " ", "\n", "\n\n", " \r\n"])

    if kind == "llama":
        count = 1
        call = {"name": "w", "parameters": arguments} | random.choice([{}, {"type": "function"}])
        text = space() + random.choice(["", "<|python_tag|>"]) + any_spelling(random, call) + space()
    else:
        count = random.choice([1, 1, 2])
        calls = [any_spelling(random, {"name": "w", "arguments": arguments}) for _ in range(count)]
        text = space() + "".join(f"<tool_call>{space()}{call}{space()}</tool_call>{space()}" for call in calls)
    choice = ["auto", "auto", "required"][seed % 3]
    done = say(kind, text, tools=[tool, CLOCK], tool_choice=choice, max_tokens=400, unchanged=True)
    assert (done.text, calls_of(done)) == ("", [("w", arguments)] * count)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "llama"])
def test_text_after_a_call_makes_up_no_other_and_is_kept(say, kind):
    done = say(kind, "Wait.", written(kind), "\nI asked! And", stop="!")
    assert (done.text, calls_of(done)) == ("Wait.\nI asked", [OSLO])


def test_json_that_only_starts_like_a_call_is_an_answer(say):
    for text in ('{"parameters": {"a": 1}}', '{"parameters": {}, "name": "Ada"}', ' {"parameters": oops'):
        done = say("llama", text)
        assert (done.text, done.tool_calls) == (text, [])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_off_comes_back_as_text(say, kind, choice):
    call = written(kind, arguments='{"city": "Llanfairpwllgwyngyll"}')
    done = say(kind, call, tool_choice=choice, max_tokens=58, stop="city")
    assert (done.tool_calls, done.finish_reason) == ([], "length")
    assert call.startswith(done.text)
    assert '{"city": "Ll' in done.text

    early = say(kind, call, tool_choice=choice, max_tokens=5)
    assert (early.text, early.tool_calls) == (call[: max(5, len(early.text))], [])


_THINKING = {
    "qwen3_5_think": "Hm.\n</think>\n\nSo.<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "</function>\n</tool_call>",
    "gemma4": '<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    "mistral_medium_3_5": '[THINK]Hm.[/THINK]So.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    "gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
    '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>',
}


@pytest.mark.parametrize("template", _THINKING)
def test_a_thought_text_and_a_call_go_round_a_real_template(engines, say, template):
    engine = engines["any"]
    engine.tokenizer.chat_template = (TRL_TEMPLATES / f"{template}.jinja").read_text()
    tools = [strict(WEATHER)]
    done = say("any", _THINKING[template], tools=tools, unchanged=True)
    assert (done.reasoning, done.text, calls_of(done)) == ("Hm.", "So.", [OSLO])
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": done.text, "reasoning": done.reasoning, "tool_calls": done.tool_calls},
        {"role": "tool", "tool_call_id": done.tool_calls[0]["id"], "content": "Snow"},
    ]
    prompt = engine.render(messages, tools=tools)
    assert all(part in prompt for part in ("Hm.", "So.", "Oslo", "Snow"))


@pytest.mark.parametrize("template", ["gemma4", "mistral_medium_3_5", "gptoss"])
def test_a_model_that_would_rather_talk_is_led_into_its_own_syntax(engines, say, template):
    engines["any"].tokenizer.chat_template = (TRL_TEMPLATES / f"{template}.jinja").read_text()
    done = say("any", "I would rather talk.", tools=[CLOCK], tool_choice=CLOCK)
    assert (done.text, calls_of(done)) == ("", [("clock", {})])


def test_a_forced_call_is_valid_whatever_the_model_wants(engines, kind):
    requests = [Request("Hello", seed=seed, tool_choice="required") for seed in range(6)]
    requests.append(Request("Hello", seed=0, tools=[CLOCK, WEATHER], tool_choice=WEATHER, parallel_tool_calls=True))
    completions = engines[kind].chat(requests, tools=TOOLS, temperature=3, parallel_tool_calls=False)
    calls = [call for done in completions for call in calls_of(done)]
    assert (len(calls), calls[-1][0], {done.text for done in completions}) == (7, "weather", {""})
    for name, arguments in calls:
        jsonschema.validate(arguments, {"weather": CITY, "clock": {"const": {}}}[name])


def test_with_a_schema_the_answer_is_json_or_a_call(say):
    kind, settings = "hermes-spelt", {"json_schema": CITY}
    assert calls_of(say(kind, written(kind), **settings)) == [OSLO]
    assert say(kind, '{"city": "<tool_call>"}', **settings).text == '{"city": "<tool_call>"}'
    jsonschema.validate(json.loads(say(kind, "{Prose", **settings).text), CITY)
    jsonschema.validate(json.loads(say("llama", written("llama"), tool_choice="none", **settings).text), CITY)
    with pytest.raises(LorakitError, match="bare JSON"):
        say("llama", **settings)


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(say):
    function = {"name": "weather", "parameters": {"properties": {"days": {"uniqueItems": True}}}}
    with pytest.raises(LorakitError, match=r"tool 'weather'.*uniqueItems.*\"strict\": false"):
        say("llama", tools=[strict({"function": function})])
    for choice in ("auto", "required"):
        assert calls_of(say("llama", written("llama"), tools=[{"function": function}], tool_choice=choice)) == [OSLO]


def forecast(city: str, unit: Literal["C", "F"] | None = None, days: tuple[int, int] | None = None) -> str:
    """The weather.

    Args:
        city: Where
        unit: Which degrees
        days: From and to

    Returns:
        The forecast
    """


class Trip(pydantic.BaseModel):
    stops: set[str]
    price: decimal.Decimal
    ticket: pathlib.Path
    seats: dict[Literal["front", "back"], int]
    back: "Trip | None" = None


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_tools_from_transformers_and_pydantic_work_as_they_come(engines, say, choice):
    trip = {"stops": ["A"], "seats": {"back": 1}, "ticket": "a/b", "price": "9.5"}
    cases = [
        (get_json_schema(forecast), {"days": [1, 2], "unit": None, "city": "Oslo"}),
        (strict(get_json_schema(forecast)), {"unit": None, "city": "Oslo"}),
        ({"function": {"name": "book", "parameters": Trip.model_json_schema()}}, {"back": trip, **trip}),
    ]
    tokenizer = engines["llama"].tokenizer
    for tool, arguments in cases:
        name = tool["function"]["name"]
        done = say("llama", written("llama", name, json.dumps(arguments)), tools=[tool], tool_choice=choice)
        assert calls_of(done) == [(name, arguments)]
        theirs = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], [tool])
        assert done.prompt_token_ids == theirs["input_ids"]


def test_python_functions_are_tools(engines, say):
    done = say("llama", written("llama", "forecast"), tools=[CLOCK, forecast], tool_choice=forecast)
    assert calls_of(done) == [("forecast", {"city": "Oslo"})]
    theirs = engines["llama"].tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], [CLOCK, forecast])
    assert done.prompt_token_ids == theirs["input_ids"]


def test_a_forced_call_keeps_to_what_can_be_enforced_of_its_schema(say):
    city = {"enum": ["Rome"], "format": "city"}
    tool = {"function": {"name": "weather", "parameters": CITY | {"properties": {"city": city}, "not": {}}}}
    done = say("llama", written("llama"), tools=[tool], tool_choice="required")
    assert calls_of(done) == [("weather", {"city": "Rome"})]


def test_a_call_and_its_result_go_back_into_the_conversation(engines, say, kind):
    (call,) = say(kind, written(kind)).tool_calls
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Snow"},
    ]
    engine = engines[kind]
    text = engine.render(messages, tools=TOOLS)
    assert all(part in text for part in (json.dumps(TOOLS), written(kind, arguments='{"city": "Oslo"} '), "Snow"))
    assert engine.chat(messages, tools=TOOLS, max_tokens=1).prompt_token_ids == engine.tokenizer.encode(text)


def calling(function):
    return [{"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool", "content": ""}]


@pytest.mark.parametrize(
    ("messages", "settings", "message"),
    [
        ("Hello", {"tools": WEATHER}, "tools must be a list"),
        ("Hello", {"tools": [WEATHER["function"]]}, r"tools\[0\] must be a dict such as"),
        ("Hello", {"tools": [strict]}, "the function strict, cannot be described.*no docstring"),
        ("Hello", {"tools": [Trip]}, "a dict, a function or a method"),
        ("Hello", {"tools": [CLOCK, CLOCK]}, "same name"),
        ("Hello", {"tools": [CLOCK] * 129}, "at most 128"),
        ("Hello", {"tools": [{"function": {"name": 'a"b'}}]}, "letters, digits"),
        ("Hello", {"tools": [{"function": {"name": "a", "params": CITY}}]}, "Did you mean 'parameters'"),
        ("Hello", {"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]}, "'object'"),
        ("Hello", {"tool_choice": "required"}, "there are no tools"),
        ("Hello", {"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ("Hello", {"tools": [CLOCK], "tool_choice": WEATHER}, "not in tools"),
        (calling({"name": "a", "arguments": "{"}), {}, r"tool_calls\[0\].function.arguments must be a JSON object"),
        ([{"role": "user", "content": "", "tool_calls": [CLOCK]}], {}, "only the assistant's"),
    ],
)
def test_bad_tools_are_refused(engines, messages, settings, message):
    with pytest.raises(LorakitError, match=message):
        engines["llama"].chat(messages, **settings)


def test_a_template_that_cannot_show_or_write_calls_is_refused(engine, scratch_adapter):
    with pytest.raises(LorakitError, match="leaves tools out"):
        engine.render("Hello", tools=TOOLS)
    with pytest.raises(LorakitError, match="leaves tool_calls out"):
        engine.chat(calling({"name": "clock"}))
    assert engine.render("Hello", tools=[]) == engine.render("Hello")
    for call in ("<tool_call><function=NAME>ARGUMENTS", "{{ raise_exception('No calls') }}"):
        (scratch_adapter / "chat_template.jinja").write_text(make_template(call))
        engine.load_adapter("other", scratch_adapter)
        with pytest.raises(LorakitError, match="none of the syntaxes"):
            engine.chat("Hello", adapter="other", tools=TOOLS)


def test_an_adapters_template_can_bring_tools_to_a_base_without(engine, scratch_adapter):
    (scratch_adapter / "chat_template.jinja").write_text(make_template(HERMES))
    engine.load_adapter("caller", scratch_adapter)
    assert calls_of(engine.chat("Hello", adapter="caller", tools=TOOLS, tool_choice=CLOCK)) == [("clock", {})]
