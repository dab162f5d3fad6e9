"""What speculation gains or costs: each prompt with it and without, in turns. A figure is time off over time on."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from harness.measuring import interleaved, ratios, report
from harness.speculation_prompts import CHATS, EDITS

from lorakit import Engine, Request

PAIRS = 10
# Each gives the requests of one pair. A temperature of 1.5 makes text that no drafter can foresee.
WORKLOADS: dict[str, Callable[[int], list[Request]]] = {
    "edit": lambda pair: [Request(EDITS[pair])],
    "chat": lambda pair: [Request(CHATS[pair])],
    "unpredictable": lambda pair: [Request(CHATS[pair], temperature=1.5, seed=pair, ignore_eos=True)],
    "sixteen": lambda pair: [Request(prompt, ignore_eos=True) for prompt in CHATS],
}


def loops(tokens: list[int]) -> bool:
    """Whether over a quarter of an answer's runs of eight tokens repeat an earlier one."""
    runs = [tuple(tokens[start : start + 8]) for start in range(len(tokens) - 7)]
    return len(set(runs)) < 0.75 * len(runs)


def measure(plain: Engine, speculating: Engine, name: str, max_tokens: int) -> None:
    answers: dict[tuple[Engine, int], Any] = {}

    def run(engine: Engine, pair: int) -> float:
        if name != "sixteen":  # whose prompts stay cached, so that only decoding is timed
            engine.clear_cache()
        started = time.perf_counter()
        answers[engine, pair] = engine.chat(WORKLOADS[name](pair), max_tokens=max_tokens)
        return time.perf_counter() - started

    for engine in (plain, speculating) if name == "sixteen" else ():
        engine.chat(WORKLOADS[name](0), max_tokens=1)
    times = interleaved(partial(run, plain), partial(run, speculating), PAIRS)
    gains = ratios(*times)
    tokens = {key: [answer.token_ids for answer in batch] for key, batch in answers.items()}
    if any(tokens[plain, pair] != tokens[speculating, pair] for pair in range(PAIRS)):
        raise SystemExit("Speculation changed an answer.")
    counted = [pair for pair in range(PAIRS) if name == "sixteen" or not loops(tokens[plain, pair][0])]
    batches = [answers[speculating, pair] for pair in counted]
    guessed = sum(len(answer.drafted) for batch in batches for answer in batch)
    made = sum(len(answer.token_ids) for batch in batches for answer in batch)
    report(f"{name} ({guessed} of {made} tokens guessed)", [gains[pair] for pair in counted], "x")
    firsts = [answers[engine, pair][0] for engine in (plain, speculating) for pair in counted]
    decoding = [answer.total_seconds - answer.first_token_seconds for answer in firsts]
    report("  after the first token", ratios(decoding[: len(counted)], decoding[len(counted) :]), "x")
    report("  seconds with speculation", times[1], "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculative", default="ngram")
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()
    with (
        Engine(arguments.model, speculative="off") as plain,
        Engine(arguments.model, speculative=arguments.speculative) as speculating,
    ):
        for engine in (plain, speculating):
            engine.chat("Hello", max_tokens=8)  # warms up
        for name in arguments.workloads:
            measure(plain, speculating, name, arguments.max_tokens)


if __name__ == "__main__":
    main()
