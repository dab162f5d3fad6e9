"""Whatever a model writes, each chat API gives what Python gives, plain and streamed."""

import json
import re
from random import Random

import pytest
from agent_samples import CITY, OSLO, call

FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", call(OSLO), call(OSLO)[:-22], "\n", "{", "é", "Hi "]
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"name": "weather", "parameters": CITY}


def events(agent, path, body):
    lines = re.findall(r"^data: (\{.*)$", agent.post(path, body | {"stream": True}).text, re.MULTILINE)
    return [json.loads(line) for line in lines]


def gathered(pieces):
    """The thought, the text and the calls' arguments, from pairs of a kind and a piece."""
    return tuple("".join(text for kind, text in pieces if kind == wanted) for wanted in ("thought", "text", "call"))


def of_chat(message):
    calls = [("call", each["function"]["arguments"]) for each in message.get("tool_calls", [])]
    return [("thought", message.get("reasoning") or ""), ("text", message.get("content") or ""), *calls]


def of_item(item):
    if item["type"] == "function_call":
        return "call", item["arguments"]
    return "thought" if item["type"] == "reasoning" else "text", item["content"][0]["text"]


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_lost_or_doubled(agent, script, seed):
    random = Random(seed)
    script(random.choice(["", "<think>Hm</think>"]) + "".join(random.choices(FRAGMENTS, k=random.randrange(6))))
    limit = random.choice([8, 45, 120])
    tools = [{"type": "function", "function": WEATHER}]
    done = agent.engine.chat(HELLO, tools=tools, max_tokens=limit)
    expected = done.reasoning or "", done.text, "".join(each["function"]["arguments"] for each in done.tool_calls)

    def check_stream(thought, text, arguments):
        """It has also sent the start of a call that the limit then cut off, and that is in the text."""
        assert (thought, text, arguments[: len(expected[2])]) == expected
        if begun := arguments.removeprefix(expected[2]):
            assert done.finish_reason == "length"
            assert begun in text.rpartition('"arguments"')[2]

    body = {"messages": HELLO, "tools": tools, "max_tokens": limit, "temperature": 0}
    assert gathered(of_chat(agent.post("/v1/chat/completions", body).json()["choices"][0]["message"])) == expected
    deltas = [chunk["choices"][0]["delta"] for chunk in events(agent, "/v1/chat/completions", body)]
    check_stream(*gathered([piece for delta in deltas for piece in of_chat(delta)]))

    body = {"input": HELLO, "tools": [{"type": "function", **WEATHER}], "max_output_tokens": limit, "temperature": 0}
    assert gathered([of_item(item) for item in agent.post("/v1/responses", body).json()["output"]]) == expected
    streamed = events(agent, "/v1/responses", body)[-1]["response"]["output"]
    check_stream(*gathered([of_item(item) for item in streamed]))

    tools = [{"name": "weather", "input_schema": CITY}]
    body = {"messages": HELLO, "tools": tools, "max_tokens": limit, "temperature": 0}
    fields = {"thinking": "thought", "text": "text", "partial_json": "call"}

    def of_blocks(blocks):
        return gathered([(kind, block.get(field, "")) for block in blocks for field, kind in fields.items()])

    check_stream(*of_blocks([event.get("delta", {}) for event in events(agent, "/v1/messages", body)]))
    content = agent.post("/v1/messages", body).json()["content"]
    assert of_blocks(content)[:2] == expected[:2]
    assert sum(block["type"] == "tool_use" for block in content) == len(done.tool_calls)
