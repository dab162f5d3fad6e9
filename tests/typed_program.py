"""A user's program, for mypy and not for running. Under strict mypy, an `ignore` that is not needed is an error."""

from pathlib import Path
from typing import assert_type

import torch

from lorakit import Completion, Engine, Request


async def right(engine: Engine, streaming: bool) -> None:
    Engine(Path("model"), kv_cache_tokens=4096, max_model_len="32k", dtype=torch.bfloat16, adapter_memory="1GB")
    assert_type(engine.chat("a", max_tokens=3, stop=["."], adapter={"sql": 0.5}), Completion)
    assert_type(engine.chat([{"role": "user", "content": "a"}], system="b"), Completion)
    assert_type(engine.chat([Request("a", temperature=1)]), list[Completion])
    assert_type(engine.generate([1, 2], logit_bias={5: -100}), Completion)
    assert_type(engine.generate(["a", "b"], adapter=None), list[Completion])
    assert_type(await engine.achat("a", seed=1), Completion)
    for delta in engine.chat("a", stream=True):
        assert_type(delta.text, str)
    engine.chat("a", stream=streaming)
    engine.chat("a", n=2, choice=["yes", "no"], chat_template_kwargs={"enable_thinking": False})[1].text.upper()
    engine.serve(api_key=["a", "b"])


def wrong(engine: Engine) -> None:
    Engine(kv_cache_token=4096)  # type: ignore[call-arg]
    Request("a", temprature=1.0)  # type: ignore[call-arg]
    Request("a", temperature="hot")  # type: ignore[arg-type]
    engine.chat("a", max_new_tokens=3)  # type: ignore[call-overload]
    engine.generate("a", system="b")  # type: ignore[call-overload]
    engine.agenerate("a", top_q=1)  # type: ignore[call-overload]
    engine.compare("a", [None], sed=1)  # type: ignore[call-arg]
    engine.serve(apikey="a")  # type: ignore[call-arg]
