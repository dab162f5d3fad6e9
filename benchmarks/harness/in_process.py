"""Sends calls straight to an engine, with no HTTP between."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.workloads import Call
from lorakit import Completion, Engine


def send(engine: Engine, call: Call) -> Completion:
    return engine.generate(call.prompt, adapter=call.adapter, max_tokens=call.new_tokens, ignore_eos=True)


def run(engine: Engine, calls: list[Call], clients: int) -> list[Completion]:
    """Each client is a thread, which sends the next call as soon as its last is answered."""
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(partial(send, engine), calls))
