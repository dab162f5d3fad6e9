"""The routes, through the real `openai` client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
import tiny

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 5}},
    "required": ["city"],
    "additionalProperties": False,
}
LOW_DETAIL = {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}{% for call in message.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }} }'
    "\n</tool_call>{% endfor %}</s>{% endfor %}<s>assistant\n"
)


@pytest.fixture
def engine(shared):
    return shared.engine


@pytest.fixture
def client(shared):
    return shared.openai


def test_models(client, engine):
    assert [model.id for model in client.models.list()] == [engine.model, "narrow", "plain", "wide"]
    assert client.models.retrieve("wide").parent == engine.model


def test_concurrent_completions_get_their_own_adapters(client, engine):
    names = [None, "plain", "wide", "narrow"]

    def ask(name):
        return client.completions.create(model=name or engine.model, prompt=tiny.TEXT, temperature=0)

    with ThreadPoolExecutor(4) as pool:
        texts = [reply.choices[0].text for reply in pool.map(ask, names)]
    assert texts == [engine.generate(tiny.TEXT, adapter=name, max_tokens=16).text for name in names]
    assert len(set(texts)) == 4


def test_token_prompts_salts_and_usage(client):
    def usage(**extra):
        body = {"ignore_eos": True, **extra}
        return client.completions.create(model="plain", prompt=tiny.tokens(40), max_tokens=3, extra_body=body).usage

    first, second, salted = usage(), usage(), usage(cache_salt="mine")
    assert (first.prompt_tokens, first.completion_tokens, first.total_tokens) == (40, 3, 43)
    assert [each.prompt_tokens_details.cached_tokens for each in (first, second, salted)] == [0, 32, 0]


def test_openais_defaults_hold_and_fit_the_context(client, engine):
    def ask(prompt):
        return client.completions.create(model="plain", prompt=prompt, seed=4, extra_body={"ignore_eos": True})

    expected = engine.generate("Hello", adapter="plain", seed=4, temperature=1.0, max_tokens=16, ignore_eos=True)
    assert ask("Hello").choices[0].text == expected.text
    assert ask(tiny.tokens(1020)).usage.completion_tokens == 4


def test_chat_plain_and_streamed(client, engine):
    settings = {"model": "wide", "messages": HELLO, "seed": 1, "max_completion_tokens": 40, "n": 1, "user": "a"}
    expected = engine.chat(HELLO, adapter="wide", seed=1, temperature=1.0, max_tokens=40)
    choice = client.chat.completions.create(**settings).choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    *chunks, last = client.chat.completions.create(**settings, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert (last.choices, last.usage.completion_tokens) == ([], len(expected.token_ids))


def test_a_replys_id_is_the_one_that_a_trace_knows(client, engine):
    with engine.trace() as trace:
        plain = client.chat.completions.create(model="wide", messages=HELLO, max_tokens=2)
        *_, chunk = client.completions.create(model="plain", prompt="Hello", stream=True)
    finished = [event.request_id for event in trace.events if event.kind == "finish"]
    assert [plain.id, chunk.id] == [f"chatcmpl-{finished[0]}", f"cmpl-{finished[1]}"]


def test_a_list_of_prompts_plain_and_streamed(client):
    settings = {"model": "plain", "prompt": ["One", "Two"], "temperature": 0}
    texts = ["", ""]
    for chunk in client.completions.create(**settings, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in client.completions.create(**settings).choices]


@pytest.mark.parametrize("stream", [False, True])
def test_a_misspelt_model_is_404_with_the_nearest_name(client, stream):
    with pytest.raises(openai.NotFoundError, match="Did you mean") as caught:
        client.chat.completions.create(model="plian", messages=HELLO, stream=stream)
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "JSON object"),
        ("[]", "JSON object"),
        ("{}", "prompt"),
        ('{"prompt": ""}', "empty"),
        ('{"prompt": []}', "empty"),
        ('{"prompt": [5, 900]}', "vocabulary"),
        ('{"prompt": [5, "a"]}', "prompt"),
        ('{"prompt": "\\ud800"}', "(?i)unicode"),
        ('{"prompt": "a", "\\ud800": 1}', "(?i)unicode|JSON object"),
        ('{"prompt": "a", "temperature": NaN}', "temperature"),
        ('{"prompt": "a", "max_tokens": "5"}', "max_tokens"),
        ('{"prompt": "a", "max_tokens": 2000, "stream": true}', "context holds 1024"),
        ('{"prompt": "a", "logit_bias": {"x": 1}}', "logit_bias"),
        ('{"prompt": "a", "max_tokens": 0}', "unless echo"),
        ('{"prompt": "a", "n": 129}', "n: .* 128"),
        ('{"prompt": ["a", "b", "c"], "n": 100}', "300 answers, and the limit is 256"),
        ('{"prompt": ["a", ""], "n": 3}', "Item 1 .* empty"),
        ('{"prompt": "", "n": 3}', "^The prompt is empty"),
        ('{"prompt": "a", "logprobs": 21}', "logprobs: .* 20"),
        pytest.param(json.dumps({"prompt": "a", "stop": ["a"] * 257}), "at most 256 strings", id="stops"),
        ('{"prompt": "a", "suffix": "b"}', "'suffix' is not supported"),
        ('{"prompt": "a", "prompt_embeds": "AAAA"}', "'prompt_embeds' is not supported"),
        ('{"prompt": "a", "response_format": {"type": "json_schema"}}', "needs a schema"),
        ('{"prompt": "a", "json_schema": {"type": "nonsense"}}', "json_schema"),
        ('{"prompt": "a", "json_schema": {}, "guided_json": {}}', "more than one field"),
        ('{"prompt": "a", "structured_outputs": {"json": {}, "regex": "a"}}', "one constraint"),
        ('{"prompt": "a", "structured_outputs": {"grammar": "a"}}', "structured_outputs.grammar"),
        ('{"prompt": "a", "best_of": 2}', "'best_of' is not supported"),
        ('{"prompt": "a", "guided_regex": "a+", "regex": "a"}', "regex in more than one field"),
        ('{"prompt": "a", "chat_template_kwargs": {"a": 1}}', "'chat_template_kwargs' is not supported"),
    ],
)
def test_a_bad_body_is_400_and_says_why(shared, body, message):
    assert_refused(shared.post("/v1/completions", body), message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chat_template": "{{ 7 * 7 }}"}, "'chat_template' is not supported"),
        ({"max_completion_tokens": 0}, "at least 1"),
        ({"tools": [WEATHER]}, "leaves tools out"),
        ({"tool_choice": "required"}, "no tools"),
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "user", "content": [LOW_DETAIL]}]}, "^messages.0.content.0.image_url.detail: .*'high'"),
        ({"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]}, "'messages.0.images' is not supported"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]},
            "messages.0.content.0: .*'image_url'",
        ),
    ],
)
def test_a_bad_chat_is_400_and_says_why(shared, fields, message):
    assert_refused(shared.post("/v1/chat/completions", {"messages": HELLO} | fields), message)


def assert_refused(response, message):
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert re.search(message, error["message"]), error["message"]


def test_n_answers_differ_repeat_with_a_seed_and_count_their_prompt_once(client, engine):
    settings = {"model": "wide", "prompt": ["One", "Two"], "n": 3, "seed": 7, "max_tokens": 6}
    expected = [
        engine.generate(prompt, adapter="wide", seed=7 + copy, temperature=1.0, max_tokens=6)
        for prompt in ("One", "Two")
        for copy in range(3)
    ]
    reply = client.completions.create(**settings)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(each.text for each in expected))
    assert len({choice.text for choice in reply.choices}) == 6
    assert reply.usage.prompt_tokens == expected[0].prompt_tokens + expected[3].prompt_tokens
    assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


def test_the_clients_own_stream_helper_gathers_n_chats_with_logprobs(client):
    settings = {"model": "plain", "messages": HELLO, "n": 2, "seed": 3, "max_tokens": 30, "top_logprobs": 2}
    plain = client.chat.completions.create(**settings, logprobs=True)
    with client.chat.completions.stream(**settings, logprobs=True) as stream:
        stream.until_done()
    for whole, gathered in zip(plain.choices, stream.current_completion_snapshot.choices, strict=True):
        assert (gathered.message.role, gathered.message.content) == ("assistant", whole.message.content)
        assert gathered.logprobs.content == whole.logprobs.content


def test_chat_logprobs_are_pefts(client, engine, model, adapters):
    reply = client.chat.completions.create(
        model="wide", messages=HELLO, temperature=0, max_tokens=8, logprobs=True, top_logprobs=3
    )
    alone, entries = engine.chat(HELLO, adapter="wide", max_tokens=8), reply.choices[0].logprobs.content
    rows = tiny.oracle_logprobs(tiny.oracle(model, adapters["wide"]), alone.prompt_token_ids + alone.token_ids)
    for entry, row in zip(entries, rows[alone.prompt_tokens - 1 : -1], strict=True):
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == alone.text


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_peft_does(client, engine, model, adapters, max_tokens):
    text = "The naïve 日本 dog"
    ids = engine.tokenizer.encode(text)
    settings = {"model": "plain", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    choice = client.completions.create(prompt=text, **settings).choices[0]
    scores, rows = choice.logprobs, tiny.oracle_logprobs(tiny.oracle(model, adapters["plain"]), ids)
    assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, len(ids) + max_tokens)
    for position, token in enumerate(ids[1:], start=1):
        row, top = rows[position - 1], scores.top_logprobs[position]
        assert (
            scores.token_logprobs[position]
            == top[scores.tokens[position]]
            == pytest.approx(row[token].item(), abs=1e-3)
        )
        assert max(top.values()) == pytest.approx(row.max().item(), abs=1e-3)
    assert choice.text.startswith(text)
    assert scores.text_offset[len(ids) - 1] == text.index(scores.tokens[len(ids) - 1])
    assert "bytes:\\xe6" in scores.tokens
    assert client.completions.create(prompt=ids, **settings).choices[0] == choice
    assert [chunk.choices[0] for chunk in client.completions.create(prompt=text, **settings, stream=True)] == [choice]


@pytest.mark.parametrize("extra", [{"echo": True}, {"logprobs": 0}, {"logprobs": 2}])
def test_streamed_completions_add_up_to_the_plain_one(client, extra):
    settings = {"model": "narrow", "prompt": "😀 ha ha ha", "max_tokens": 60, "temperature": 0} | extra
    plain = client.completions.create(**settings).choices[0]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**settings, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == plain.text
    assert plain.text.startswith(settings["prompt"]) == ("echo" in extra)
    for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset") if "logprobs" in extra else ():
        assert [item for chunk in chunks for item in getattr(chunk.logprobs, name)] == getattr(plain.logprobs, name)


def test_content_parts_and_fields_that_change_nothing(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "store": False, "stop": None}
    settings = {"model": "plain", "temperature": 0, "max_tokens": 5}
    reply = client.chat.completions.create(messages=parts, **settings, **neutral)
    assert reply.choices == client.chat.completions.create(messages=HELLO, **settings).choices


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "strict": True, "schema": CITY}}},
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"json_schema": CITY},
        {"guided_json": json.dumps(CITY)},
        {"structured_outputs": {"json": CITY}},
    ],
)
def test_each_spelling_of_a_schema_is_enforced(client, extra):
    reply = client.chat.completions.create(model="plain", messages=HELLO, seed=1, extra_body=extra)
    jsonschema.validate(json.loads(reply.choices[0].message.content), CITY)


def test_the_client_parses_an_answer_into_its_class(client):
    class Verdict(pydantic.BaseModel):
        is_fine: bool

    reply = client.chat.completions.parse(model="wide", messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    loose = client.chat.completions.create(
        model="wide", messages=HELLO, response_format={"type": "json_object"}, max_tokens=60, seed=1
    )
    assert loose.choices[0].message.content.lstrip().startswith("{")


def test_a_tool_is_called_plain_and_streamed_and_its_result_goes_back(serve, scratch_adapter):
    (scratch_adapter / "chat_template.jinja").write_text(TEMPLATE_WITH_TOOLS)
    served = serve()
    served.engine.load_adapter("caller", scratch_adapter)
    chat = served.openai.chat.completions
    settings = {"model": "caller", "tools": [WEATHER], "seed": 1}
    forced = settings | {"messages": HELLO, "tool_choice": "required", "parallel_tool_calls": False}
    choice = chat.create(**forced).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    with chat.stream(**forced) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert (streamed.finish_reason, streamed.message.content) == ("tool_calls", "")
    assert streamed.message.tool_calls[0].function.arguments == call.function.arguments
    for message in (choice.message, streamed.message.model_dump()):
        messages = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
        scored = chat.create(**settings, messages=messages, tool_choice="none", max_tokens=1)
        assert scored.usage.prompt_tokens > len(
            served.engine.tokenizer.encode(call.function.arguments + json.dumps(WEATHER))
        )


def test_an_adapters_added_token_is_spelt_by_its_own_tokenizer(serve, model, tmp_path):
    base, tokenizer = tiny.oracle(model), tiny.make_tokenizer()
    tokenizer.add_tokens(["<sql>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tiny.make_tuned(base).save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    served = serve()
    served.engine.load_adapter("grown", tmp_path)
    reply = served.complete(model="grown", max_tokens=1, logprobs=0, logit_bias={tiny.VOCABULARY: 100}).json()
    assert reply["choices"][0]["logprobs"]["tokens"] == ["<sql>"]
    tokens = served.post("/tokenize", {"inputs": "<sql>", "parameters": {"adapter_id": "grown"}}).json()
    assert [token["id"] for token in tokens] == [tiny.VOCABULARY]


def test_a_bias_outside_the_vocabulary_names_its_field(shared):
    reply = shared.complete(logit_bias={"999999": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logit_bias")


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        ("Application/JSON; charset=utf-8", 200),
        ("application/vnd.api+json", 200),
        ("application/jsonl", 400),
        ("text/plain; application/json", 400),
        ("", 400),
    ],
)
def test_a_body_must_be_marked_as_json(shared, kind, status):
    reply = shared.post("/v1/completions", {"prompt": "Hello", "max_tokens": 1}, **{"Content-Type": kind})
    assert reply.status_code == status
