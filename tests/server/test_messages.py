"""/v1/messages, through the real `anthropic` client."""

import json
import re

import anthropic
import pydantic
import pytest
import tiny
from agent_samples import AFTER_RESULTS, CITY, FULL_ANSWER, OSLO, call
from anthropic.types import Message, RawMessageStreamEvent

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"name": "weather", "input_schema": CITY}
PLAIN = {"model": "base", "messages": HELLO, "max_tokens": 300}
ASKING = PLAIN | {"tools": [WEATHER]}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


class City(pydantic.BaseModel):
    city: str


def both_ways(served, **asking):
    """Checks that a stream adds up to the plain message, and gives that."""

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True, warnings=False) for block in message.content]
        usage = message.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return blocks, message.stop_reason, message.stop_sequence, counts

    plain = served.anthropic.messages.create(**asking)
    with served.anthropic.messages.stream(**asking) as stream:
        assert essence(stream.get_final_message()) == essence(plain)
    return plain


def test_an_adapter_answers_as_it_does_in_python(shared):
    system = tiny.TEXT + " By Anthropic's API."
    expected = shared.engine.chat(HELLO, system=system, adapter="wide", temperature=1.0, seed=3, max_tokens=12)
    asking = {"model": "wide", "messages": HELLO, "system": system}
    message = both_ways(shared, **asking, max_tokens=12, extra_body={"seed": 3})
    assert (message.content[0].text, message.model, message.stop_reason) == (expected.text, "wide", "max_tokens")
    assert message.usage.cache_read_input_tokens > 0
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == expected.prompt_tokens
    assert shared.anthropic.messages.count_tokens(**asking).input_tokens == expected.prompt_tokens
    assert "wide" in shared.http.get(f"/trace/{message.id}").json()["explanation"]


def test_a_thought_text_and_calls_are_blocks(agent, script):
    script(FULL_ANSWER)
    message = both_ways(agent, **ASKING)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Two cities.", "Asking.", "tool_use")
    assert [(each.name, each.input["city"]) for each in calls] == [("weather", "Oslo"), ("weather", "Rome")]

    Message.model_validate(agent.post("/v1/messages", ASKING).json())
    lines = re.findall(r"event: (.*)\ndata: (.*)\n\n", agent.post("/v1/messages", ASKING | {"stream": True}).text)
    events = [EVENT.validate_json(data) for _, data in lines]
    assert [event.type for event in events] == [name for name, _ in lines]
    order = " ".join(event.type.removeprefix("content_block_") for event in events)
    assert re.fullmatch(r"message_start (start (delta ){2,}stop ){4}message_delta message_stop", order)
    assert events[0].message.usage.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("form", ["objects", "dicts", "from a stream"])
def test_a_replys_blocks_go_back(agent, script, prompts, form):
    script(FULL_ANSWER)
    content = agent.anthropic.messages.create(**ASKING).content
    if form == "from a stream":
        with agent.anthropic.messages.stream(**ASKING) as stream:
            content = stream.get_final_message().content
    results = [
        {"type": "tool_result", "tool_use_id": content[2].id, "content": "Snow"},
        {"type": "tool_result", "tool_use_id": content[3].id, "content": [{"type": "text", "text": "Sun"}]},
    ]
    if form == "dicts":
        results.reverse()  # as when the second tool finishes first
        content = [block.model_dump() for block in content]
    messages = [*HELLO, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    agent.anthropic.messages.create(**ASKING | {"messages": messages})
    assert prompts[-1].endswith("<s>user\nHello</s>" + AFTER_RESULTS)


def test_the_clients_own_tool_loop(agent, script):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The forecast."""
        script(f"Snow in {city}.")
        return "Snow"

    script(call(OSLO))
    runner = agent.anthropic.beta.messages.tool_runner(**PLAIN, tools=[weather], max_iterations=3)
    assert runner.until_done().content[0].text == "Snow in Oslo."


def test_the_client_parses_an_answer_into_its_class(agent, script):
    script(f"<think>Hm.</think>{OSLO}")
    assert agent.anthropic.messages.parse(**PLAIN, output_format=City).parsed_output == City(city="Oslo")
    with agent.anthropic.messages.stream(**PLAIN, output_format=City) as stream:
        assert stream.get_final_message().parsed_output == City(city="Oslo")


def test_each_way_to_end_has_its_reason(agent, script):
    def ending(text, **more):
        script(text)
        message = both_ways(agent, **ASKING | more)
        return message.stop_reason, message.stop_sequence, getattr(message.content[-1], "text", None)

    assert ending("One. Two") == ("end_turn", None, "One. Two")
    assert ending("") == ("end_turn", None, "")
    assert ending("One. Two", stop_sequences=["!", ". T"]) == ("stop_sequence", ". T", "One")
    limit = len(agent.engine.tokenizer.encode(call(OSLO).partition("slo")[0]))
    script(call(OSLO))
    cut = agent.anthropic.messages.create(**ASKING | {"max_tokens": limit})
    assert cut.stop_reason == "max_tokens"
    assert [block.text for block in cut.content] == [call(OSLO).partition("slo")[0]]
    assert ending("No.", tool_choice={"type": "none"})[0] == "end_turn"


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "clock"}])
def test_a_call_can_be_forced(agent, script, choice):
    script("")
    clock = {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}}
    choice = choice | {"disable_parallel_tool_use": True}
    more = {"tools": [clock], "tool_choice": choice, "thinking": {"type": "disabled"}, "extra_body": {"seed": 1}}
    assert [(block.name, block.input) for block in both_ways(agent, **PLAIN | more).content] == [("clock", {})]


def test_a_last_turn_of_the_assistant_is_continued(agent, script, prompts):
    script("Oslo")
    for start, ending in [("It is", "Hello</s><s>assistant\nIt is"), ("", "Hello</s><s>assistant\n")]:
        message = both_ways(agent, **PLAIN | {"messages": [*HELLO, {"role": "assistant", "content": start}]})
        assert prompts[-1].endswith(ending)
        assert message.content[0].text == "Oslo"


def test_a_request_in_the_shape_that_coding_agents_send(agent, script, prompts):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    use = {
        "type": "tool_use",
        "id": "toolu_1",
        "name": "weather",
        "input": {"city": "Oslo"},
        "caller": {"type": "direct"},
    }
    note = {"type": "document", "title": "Note", "source": {"type": "text", "media_type": "text/plain", "data": "Cold"}}
    body = {
        "model": "base",
        "max_tokens": 32000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1f;"},
            {"type": "text", "text": "Code."} | cached,
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "cwd"}, note | cached]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AA"}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True}]},
            {"role": "system", "content": "Hurry."},
        ],
        "tools": [WEATHER | cached | {"description": "Sky.", "eager_input_streaming": True}],
        "metadata": {"user_id": "a"},
        "thinking": {"type": "disabled"},
        "output_config": {"effort": "low"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    script("Done.")
    assert agent.post("/v1/messages?beta=true", body).json()["content"] == [{"type": "text", "text": "Done."}]
    assert prompts[-1].endswith(
        "<s>effort\nlow</s><s>system\nCode.</s><s>user\ncwd\nNote\nCold</s>"
        f"<s>assistant\n{call(OSLO)}</s><s>tool\nError:\n</s><s>user\nHurry.</s><s>assistant\n<think></think>"
    )
    tokens = agent.post("/v1/messages/count_tokens?beta=true", body).json()["input_tokens"]
    assert tokens == len(agent.engine.tokenizer.encode(prompts[-1]))


def test_the_context_ends_an_answer_and_refuses_a_prompt_that_can_still_be_counted(shared):
    def asking(repeats):
        return {"model": "plain", "messages": [{"role": "user", "content": "#" * repeats}]}

    message = both_ways(shared, **asking(990), max_tokens=4000, extra_body={"ignore_eos": True, "seed": 1})
    assert message.stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1023 maximum"):
        shared.anthropic.messages.create(**asking(20_990), max_tokens=1)
    counts = [shared.anthropic.messages.count_tokens(**asking(each)).input_tokens for each in (990, 20_990)]
    assert counts[1] == counts[0] + 20_000
    tiny.assert_nothing_held(shared.engine)


def with_block(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": None}, "^max_tokens: Field required"),
        ({"container": "c"}, "^container: .*stores nothing"),
        ({"mcp_servers": [{"name": "a"}]}, "^mcp_servers: .*runs no tools"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not supported"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        (with_block({"type": "image", "source": {"type": "file", "file_id": "f"}}), "stores no files"),
        (with_block({"type": "image", "source": {"type": "url", "url": "a.png"}}), "Paths are not read"),
        (with_block({"type": "document", "source": {"type": "base64"}}), "^messages.0.content.0.source.type"),
        (with_block({"type": "tool_use", "id": "1", "name": "a", "input": {}}), "message of the assistant"),
        ({"messages": [], "system": "a"}, "empty"),
        ({"stop": ["a"]}, "'stop' is not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(shared, fields, message):
    reply = shared.post("/v1/messages", PLAIN | {"stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, reply.json()["type"], error["type"]) == (400, "error", "invalid_request_error")
    assert re.search(message, error["message"]), error["message"]


def test_keys_and_errors_are_anthropics(serve, before_forward):
    served = serve(api_key="secret")
    asking = PLAIN | {"max_tokens": 1}

    def status(**headers):
        return served.http.post("/v1/messages", json=asking, headers=headers).status_code

    assert status() == status(**{"x-api-key": "wrong"}) == 401
    assert status(Authorization="Bearer secret", **{"x-api-key": "wrong"}) == 200
    with pytest.raises(anthropic.AuthenticationError, match=r"x-api-key.*authentication_error"):
        served.anthropic.messages.create(**asking)

    client = served.anthropic.with_options(api_key="secret")
    assert [model.display_name for model in client.models.list()][1:] == ["narrow", "plain", "wide"]
    with pytest.raises(anthropic.NotFoundError, match="Did you mean"):
        client.messages.create(**asking | {"model": "plian"})
    with pytest.raises(anthropic.NotFoundError, match="stores nothing"):
        client.messages.batches.list()
    unknown = served.http.post("/v1/messages/nothing", json=asking, headers={"x-api-key": "secret"})
    assert (unknown.status_code, unknown.json()["error"]["type"]) == (404, "not_found_error")
    before_forward(lambda batch: 1 / 0)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(**asking, stream=True))
    assert json.loads(served.post("/v1/messages", asking, "secret").text)["error"]["type"] == "api_error"
