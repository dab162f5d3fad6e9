"""/v1/responses, through the real `openai` client."""

import json
import re

import openai
import pydantic
import pytest
from agent_samples import AFTER_RESULTS, CITY, FULL_ANSWER, OSLO, ROME, call
from openai.types.responses import Response, ResponseStreamEvent

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
ASKING = {"model": "base", "input": "Weather?", "tools": [WEATHER]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class City(pydantic.BaseModel):
    city: str


def events_of(reply):
    """Checks what every stream must hold: its names, its numbers, and the client's own types."""
    events = []
    for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", reply.text):
        events.append(json.loads(data))
        assert (events[-1]["type"], events[-1]["sequence_number"]) == (name, len(events) - 1)
        EVENT.validate_python(events[-1])
    return events


def essence(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True, warnings=False) for item in response.output]


def test_an_adapter_answers_as_it_does_in_python(shared):
    expected = shared.engine.chat("Hello", system="Be brief.", adapter="wide", temperature=1.0, seed=3, max_tokens=12)
    asking = {"model": "wide", "input": "Hello", "instructions": "Be brief.", "max_output_tokens": 12}
    response = shared.openai.responses.create(**asking, extra_body={"seed": 3})
    assert (response.output_text, response.model) == (expected.text, "wide")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.prompt_tokens, 12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    events = events_of(shared.post("/v1/responses", asking | {"seed": 3, "stream": True}))
    assert "".join(event["delta"] for event in events if "delta" in event) == expected.text
    assert events[-1]["type"] == "response.incomplete"
    assert "wide" in shared.http.get(f"/trace/{response.id}").json()["explanation"]
    del asking["max_output_tokens"]
    assert shared.openai.responses.input_tokens.count(**asking).input_tokens == expected.prompt_tokens


def test_a_thought_text_and_calls_are_items_plain_and_streamed(agent, script):
    script(FULL_ANSWER)
    plain = Response.model_validate(agent.post("/v1/responses", ASKING).json())
    thought, message, *calls = plain.output
    assert (thought.content[0].text, message.content[0].text) == ("Two cities.", "Asking.")
    assert [(each.name, each.arguments) for each in calls] == [("weather", OSLO), ("weather", ROME)]
    assert plain.status == "completed"
    assert 0 < plain.usage.output_tokens_details.reasoning_tokens < plain.usage.output_tokens

    events = events_of(agent.post("/v1/responses", ASKING | {"stream": True}))
    assert essence(Response.model_validate(events[-1]["response"])) == essence(plain)
    assert [each["item"] for each in events if each["type"].endswith("item.done")] == events[-1]["response"]["output"]
    for index, whole in enumerate(["Two cities.", "Asking.", OSLO, ROME]):
        pieces = [each["delta"] for each in events if "delta" in each and each["output_index"] == index]
        assert "".join(pieces) == whole
        assert len(pieces) > 1


@pytest.mark.parametrize("form", ["objects", "dicts", "from a stream"])
def test_output_items_go_back_as_input(agent, script, prompts, form):
    script(FULL_ANSWER)
    responses = agent.openai.responses
    output = responses.create(**ASKING).output
    if form == "from a stream":
        with responses.stream(**ASKING) as stream:
            output = stream.get_final_response().output
    results = [
        {"type": "function_call_output", "call_id": output[2].call_id, "output": "Snow"},
        {
            "type": "function_call_output",
            "call_id": output[3].call_id,
            "output": [{"type": "input_text", "text": "Sun"}],
        },
    ]
    if form == "dicts":
        output = [item.model_dump() for item in output]
    responses.create(**ASKING | {"input": [{"role": "user", "content": "Weather?"}, *output, *results]})
    assert prompts[-1].endswith("<s>user\nWeather?</s>" + AFTER_RESULTS)


def test_the_client_parses_text_and_arguments(agent, script):
    script(f"<think>Hm.</think>{OSLO}")
    asking = {"model": "base", "input": "Where?", "text_format": City}
    response = agent.openai.responses.parse(**asking)
    with agent.openai.responses.stream(**asking) as stream:
        assert stream.get_final_response().output_parsed == response.output_parsed == City(city="Oslo")
    script(call(ROME, "City"))
    called = agent.openai.responses.parse(
        model="base",
        input=[*response.output[1:], {"role": "user", "content": "And?"}],
        tools=[openai.pydantic_function_tool(City)],
    )
    assert called.output[0].parsed_arguments == City(city="Rome")


def test_a_schema_and_a_named_choice_are_enforced(agent, script):
    script("")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    text = {"format": {"type": "json_schema", "name": "one", "schema": schema}}
    asking = {"model": "base", "input": "Hi", "temperature": 0, "extra_body": {"chat_template_kwargs": {}}}
    response = agent.openai.responses.create(**asking, text=text, reasoning={"effort": "none"})
    assert json.loads(response.output_text) == {"a": 1}
    tools = [WEATHER, {"type": "function", "name": "one", "parameters": schema}]
    choice = {"type": "function", "name": "one"}
    response = agent.openai.responses.create(**asking, tools=tools, tool_choice=choice, reasoning={"effort": "none"})
    assert [(item.name, json.loads(item.arguments)) for item in response.output] == [("one", {"a": 1})]


def test_a_call_that_is_cut_off_says_so(agent, script):
    script(call(OSLO))
    limit = len(agent.engine.tokenizer.encode(call(OSLO).partition("slo")[0]))
    response = agent.openai.responses.create(**ASKING, max_output_tokens=limit)
    assert [(item.status, item.type) for item in response.output] == [("incomplete", "message")]
    assert response.output_text == call(OSLO).partition("slo")[0]

    *_, last = agent.openai.responses.create(**ASKING, max_output_tokens=limit, stream=True)
    started, text = last.response.output
    assert (started.status, started.arguments) == ("incomplete", '{"city": "O')
    assert text.content[0].text == response.output_text


def test_a_request_in_the_shape_that_coding_agents_send(agent, script, prompts):
    def says(role, *texts):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}

    script(call(OSLO, "maps__weather"))
    body = {
        "instructions": "Code.",
        "input": [
            says("developer", "Sandboxed."),
            says("user", "cwd", "shell"),
            says("user", "Go."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "AAAA"},
            {"type": "function_call", "call_id": "1", "name": "weather", "namespace": "maps", "arguments": ROME},
            {"type": "function_call_output", "call_id": "1", "output": "Sun"},
            says("developer", "Hurry."),
        ],
        "tools": [
            {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER | {"strict": False}]}
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "stream": True,
        "prompt_cache_key": "a",
        "client_metadata": {"a": "b"},
    }
    (item,) = events_of(agent.post("/v1/responses", body))[-1]["response"]["output"]
    assert (item["namespace"], item["name"], item["arguments"]) == ("maps", "weather", OSLO)
    assert prompts[-1].endswith(
        "<s>effort\nhigh</s><s>system\nCode.\nSandboxed.</s><s>user\ncwd\nshell\nGo.</s>"
        f"<s>assistant\n{call(ROME, 'maps__weather')}</s><s>tool\nSun</s><s>user\nHurry.</s><s>assistant\n"
    )


def with_part(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "^previous_response_id: .*stores nothing"),
        ({"conversation": {"id": "c"}}, "conversation", "stores nothing"),
        ({"store": True}, "store", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "item_reference .*stores nothing"),
        ({"input": [{"id": "a"}]}, "input.0", "item_reference"),
        (with_part({"type": "input_image", "file_id": "f"}), "input.0.content.0.file_id", "stores no files"),
        (with_part({"type": "input_file", "file_id": "f"}), "input.0.content.0", "'input_file'"),
        (with_part({"type": "input_image", "image_url": "/etc/a.png"}), None, "Paths are not read"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "'web_search' is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs a schema"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater than"),
        ({"max_output_tokens": 5000}, None, "context holds"),
        ({"input": []}, None, "empty"),
        ({"temprature": 1}, "temprature", "not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(shared, fields, param, message):
    reply = shared.post("/v1/responses", {"input": "Hi", "stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert re.search(message, error["message"]), error["message"]


def test_nothing_can_be_fetched_later(shared):
    responses = shared.openai.responses
    for ask in (responses.retrieve, responses.delete, responses.cancel, shared.openai.conversations.retrieve):
        with pytest.raises(openai.NotFoundError, match="stores nothing"):
            ask("resp_1")


def test_a_failure_ends_the_stream_with_both_of_its_events(serve, before_forward):
    served = serve()
    before_forward(lambda batch: 1 / 0)
    *_, error, failed = events_of(served.post("/v1/responses", {"input": "Hi", "stream": True}))
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    with pytest.raises(openai.APIError, match="failed"):
        list(served.openai.responses.create(model="plain", input="Hi", stream=True))
