"""The tool loop of openai-agents, against a server on loopback. `make test-agents` runs this."""

import asyncio
import os

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # before the import, or it would send traces to OpenAI

import agents
import httpx2
import openai
import pydantic
import pytest
from agent_samples import AFTER_RESULTS, FULL_ANSWER, OSLO

from lorakit import Engine

pytestmark = pytest.mark.timeout(900)

APIS = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}


class City(pydantic.BaseModel):
    city: str


def run(url, api, question, streamed, **fields):
    async def loop():
        async with httpx2.AsyncClient(trust_env=False, timeout=600) as http:
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http)
            agent = agents.Agent("Helper", model=APIS[api]("base", client), **fields)
            options = {"max_turns": 3, "run_config": agents.RunConfig(tracing_disabled=True)}
            if not streamed:
                return await agents.Runner.run(agent, question, **options)
            result = agents.Runner.run_streamed(agent, question, **options)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(loop())


@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_an_agent_thinks_calls_two_tools_and_answers_in_its_class(agent, script, prompts, api, streamed):
    @agents.function_tool
    def weather(city: str) -> str:
        """The forecast."""
        script(f"<think>Snow is there.</think>{OSLO}")
        return {"Oslo": "Snow", "Rome": "Sun"}[city]

    script(FULL_ANSWER.replace("Asking.", ""))
    result = run(agent.url, api, "Where is snow?", streamed, instructions="Help.", tools=[weather], output_type=City)
    assert result.final_output == City(city="Oslo")
    assert result.context_wrapper.usage.requests == 2
    assert prompts[-1].endswith(AFTER_RESULTS.partition("Asking.")[2])
    if api == "responses":  # over chat completions, the library keeps thoughts only for models that it knows
        assert "<think>Two cities.</think>" in prompts[-1]


@pytest.mark.real_model
def test_a_real_model_uses_a_tools_result():
    asked = []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Gives the temperature in a city now."""
        asked.append(city)
        return "It is 17 degrees."

    settings = agents.ModelSettings(temperature=0, max_tokens=48)
    with Engine("HuggingFaceTB/SmolLM2-1.7B-Instruct", kv_cache_tokens=2048) as engine:
        url = engine.serve(port=0).url
        question = "What is the temperature in Oslo?"
        result = run(url, "responses", question, streamed=True, tools=[get_temperature], model_settings=settings)
    assert asked == ["Oslo"]
    assert "17" in result.final_output
