"""What chat completions and completions have beyond OpenAI's own fields, and the names that a model goes by."""

import re

import pytest
from agent_samples import AFTER_RESULTS, CITY, FULL_ANSWER, OSLO, ROME

from lorakit import LorakitError, LorakitWarning

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
ASKING = {"model": "base", "messages": HELLO, "tools": [WEATHER]}


def test_a_thought_and_calls_stream_in_pieces_and_each_call_is_said_to_be_done(agent, script):
    script(FULL_ANSWER)
    reply = agent.openai.chat.completions.create(**ASKING)
    with agent.openai.chat.completions.stream(**ASKING) as stream:
        events = list(stream)
        streamed = stream.get_final_completion()
    for choice in (reply.choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("Two cities.", "Two cities.")
        assert (message.content, choice.finish_reason) == ("Asking.", "tool_calls")
        assert [call.function.arguments for call in message.tool_calls] == [OSLO, ROME]
    assert [event.arguments for event in events if event.type.endswith("arguments.done")] == [OSLO, ROME]
    assert sum(event.type.endswith("arguments.delta") for event in events) > 4
    assert reply.usage.completion_tokens_details.reasoning_tokens > 0


@pytest.mark.parametrize("dropped", [None, "reasoning", "reasoning_content"])
def test_a_thought_goes_back_under_either_name(agent, script, prompts, dropped):
    script(FULL_ANSWER)
    message = agent.openai.chat.completions.create(**ASKING).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["Snow", "Sun"], strict=True)
    ]
    messages = [*HELLO, message.model_dump(exclude={dropped}) if dropped else message, *results]
    agent.openai.chat.completions.create(**ASKING | {"messages": messages}, max_tokens=1)
    assert prompts[-1].endswith(AFTER_RESULTS)


STARTED = [*HELLO, {"role": "assistant", "content": "It is"}]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, "<s>assistant\n<think></think>"),
        ({"reasoning_effort": "none"}, "none</s><s>user\nHello</s><s>assistant\n<think></think>"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "<s>assistant\n"),
        ({"add_generation_prompt": False}, "Hello</s>"),
        ({"messages": STARTED}, "It is</s><s>assistant\n"),
        ({"messages": STARTED, "continue_final_message": True}, "<s>assistant\nIt is"),
    ],
)
def test_a_request_steers_the_template(agent, prompts, fields, ending):
    assert agent.post("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1} | fields).status_code == 200
    assert prompts[-1].endswith(ending)


def test_the_engines_variables_are_the_defaults_of_each_api(serve, make_engine, agent_model, prompts):
    served = serve(make_engine(agent_model, chat_template_kwargs={"enable_thinking": False}))
    chat = {"messages": HELLO, "max_tokens": 1}
    for path, body, thinking in [
        ("/v1/chat/completions", chat, {"chat_template_kwargs": {"enable_thinking": True}}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 1}, {"reasoning": {"effort": "low"}}),
        ("/v1/messages", chat, {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
    ]:
        served.post(path, body)
        served.post(path, body | thinking)
        assert [prompt.endswith("<think></think>") for prompt in prompts[-2:]] == [True, False]


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"structured_outputs": {"json_object": True}}, r"(?s)\s*\{.*"),
    ],
)
def test_each_spelling_of_a_constraint_is_enforced(shared, extra, pattern):
    asking = {"model": "plain", "seed": 1, "max_tokens": 30, "extra_body": extra}
    assert re.fullmatch(
        pattern, shared.openai.chat.completions.create(messages=HELLO, **asking).choices[0].message.content
    )
    assert re.fullmatch(pattern, shared.openai.completions.create(prompt="Hello", **asking).choices[0].text)


def test_token_controls_reach_the_engine(agent, script):
    def answer(**fields):
        choice = agent.complete(max_tokens=30, return_token_ids=True, **fields).json()["choices"][0]
        return choice["text"], len(choice["token_ids"])

    script("#<s>%")
    assert answer() == ("#%", 4)
    assert answer(skip_special_tokens=False) == ("#<s>%", 4)
    assert answer(stop_token_ids=agent.engine.tokenizer.encode("%")) == ("#", 3)
    assert answer(min_tokens=9)[1] == 10


@pytest.mark.parametrize("more", [{}, {"logprobs": 1, "stop": "never"}, {"echo": True}])
def test_completions_give_their_token_ids(shared, more):
    expected = shared.engine.generate("Hello 日本", adapter="wide", max_tokens=20)
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    asking = {"model": "wide", "prompt": "Hello 日本", "max_tokens": 20, "temperature": 0, "extra_body": extra} | more
    plain = shared.openai.completions.create(**asking).choices[0]
    assert (plain.prompt_token_ids, plain.token_ids) == (expected.prompt_token_ids, expected.token_ids)
    assert plain.text == ("Hello 日本" if "echo" in more else "") + expected.text
    first, *later = (chunk.choices[0] for chunk in shared.openai.completions.create(**asking, stream=True))
    assert [each.prompt_token_ids for each in (first, *later)] == [expected.prompt_token_ids] + [None] * len(later)
    assert [token for each in (first, *later) for token in each.token_ids] == expected.token_ids
    if "logprobs" in more:
        names = [f"token_id:{token}" for token in expected.token_ids]
        assert plain.logprobs.tokens == [next(iter(top)) for top in plain.logprobs.top_logprobs] == names


def test_chats_give_their_token_ids(shared):
    expected = shared.engine.chat(HELLO, adapter="wide", max_tokens=20)
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True, "return_prompt_text": True}
    asking = {"model": "wide", "messages": HELLO, "max_tokens": 20, "temperature": 0, "extra_body": extra}
    plain = shared.openai.chat.completions.create(**asking, logprobs=True)
    assert (plain.prompt_token_ids, plain.choices[0].token_ids) == (expected.prompt_token_ids, expected.token_ids)
    assert plain.choices[0].logprobs.content[0].token == f"token_id:{expected.token_ids[0]}"
    chunks = list(shared.openai.chat.completions.create(**asking, stream=True))
    assert plain.prompt_text == chunks[0].prompt_text == shared.engine.tokenizer.decode(expected.prompt_token_ids)
    assert chunks[0].prompt_token_ids == expected.prompt_token_ids
    assert [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", [])] == expected.token_ids


def test_the_servers_logprobs_mode_is_a_default(serve, shared):
    def score(served, **fields):
        return served.complete(logprobs=0, temperature=0.5, seed=1, **fields).json()["choices"][0]["logprobs"]

    served = serve(logprobs_mode="processed_logprobs")
    assert score(served) == score(shared, logprobs_mode="processed_logprobs") != score(shared)
    assert score(served, logprobs_mode="raw_logprobs") == score(shared)


def text(served, model):
    return served.complete(model=model).json()["choices"][0]["text"]


def test_served_names_and_base_name_the_base_unless_an_adapter_has_the_name(serve, adapters):
    served = serve(served_model_name=["small", "org/small"])
    base = text(served, served.engine.model)
    assert text(served, "small") == text(served, "org/small") == text(served, "base") == base
    listed = [(model.id, model.parent) for model in served.openai.models.list()]
    assert listed[:3] == [("small", None), ("org/small", None), ("narrow", "small")]
    assert served.complete().json()["model"] == served.openai.models.retrieve("base").id == "small"
    served.engine.load_adapter("base", adapters["wide"])
    assert text(served, "base") == text(served, "wide") != base
    with pytest.raises(LorakitError, match="so is an adapter's name"):
        served.engine.serve(port=0, served_model_name="wide")


def test_a_served_name_is_the_adapters_if_that_is_the_model(serve, make_engine, adapters, shared):
    with pytest.warns(LorakitWarning, match="is an adapter"):
        engine = make_engine(adapters["wide"])
    served = serve(engine, served_model_name="mine")
    assert text(served, "mine") == text(shared, "wide") != text(served, "base")
    assert served.openai.models.retrieve("mine").parent == served.openai.models.list().data[0].id
    assert {model.task for model in served.openai.models.list()} == {"generate"}
