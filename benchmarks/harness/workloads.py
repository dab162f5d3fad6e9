"""The fixed workloads of the race, as seeded token-id prompts."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from harness.measuring import seconds

NAMES = ["solo", "mixed", "same", "prefill", "document", "warm"]
ADAPTER_NAMES = [f"a{index}" for index in range(16)]
MIXED_PROMPT_TOKENS = MIXED_NEW_TOKENS = 64


@dataclass(frozen=True)
class Call:
    adapter: str
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    calls: list[Call]
    clients: int
    primer: Call | None = None  # sent first and not timed


# Sends calls from so many clients, and gives the answers.
Run = Callable[[list[Call], int], list[str]]


def zipf(generator: random.Random, choices: int, exponent: float, count: int) -> list[int]:
    return generator.choices(range(choices), [rank**-exponent for rank in range(1, choices + 1)], k=count)


def random_prompt(generator: random.Random, length: int) -> list[int]:
    return [generator.randrange(1000, 30000) for _ in range(length)]


def mixed_call(generator: random.Random, adapter: str) -> Call:
    return Call(adapter, random_prompt(generator, MIXED_PROMPT_TOKENS), MIXED_NEW_TOKENS)


def build(name: str, seed: int) -> Workload:
    """A new seed gives new prompts, so no round profits from the one before."""
    generator = random.Random(f"{name}{seed}")

    def tokens(count: int) -> list[int]:
        return random_prompt(generator, count)

    if name == "solo":  # one person chatting with one adapter
        return Workload([Call("a0", tokens(32), 128)], clients=1)
    if name == "mixed":  # 16 clients, each on an adapter of its own
        return Workload([mixed_call(generator, adapter) for adapter in ADAPTER_NAMES], clients=16)
    if name == "same":  # the same load on one adapter: mixed / same is the cost of mixing
        return Workload([mixed_call(generator, "a0") for _ in ADAPTER_NAMES], clients=16)
    if name == "prefill":  # time to the first token of a long, new prompt
        return Workload([Call("a0", tokens(2048), 1)], clients=1)
    document = tokens(2048)
    if name == "document":  # 8 questions arrive together about one new document
        return Workload([Call("a0", document + tokens(16), 32) for _ in range(8)], clients=8)
    if name == "warm":  # time to the first token of a second question
        primer = Call("a0", document + tokens(16), 1)
        return Workload([Call("a0", document + tokens(16), 1)], clients=1, primer=primer)
    raise ValueError(f"unknown workload {name!r}")


def time_workload(run: Run, name: str, seed: int) -> float:
    workload = build(name, seed)
    if workload.primer:
        run([workload.primer], 1)
    return seconds(run, workload.calls, workload.clients)
