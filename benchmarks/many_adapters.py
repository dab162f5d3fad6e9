"""Serving more adapters than fit in memory: throughput, start-up, a cold adapter's delay, and memory over swaps.

The first run writes about 1 MB for each adapter into the user's cache. A cold adapter is one that the engine
has to read: the operating system may well have its file cached.
"""

import argparse
import random
from functools import partial
from pathlib import Path

import psutil
from harness import contenders, in_process
from harness.files import Files, prepare, write_adapters
from harness.measuring import MEBIBYTE, differences, interleaved, ratios, report, seconds, token_seconds
from harness.workloads import (
    ADAPTER_NAMES,
    MIXED_NEW_TOKENS,
    MIXED_PROMPT_TOKENS,
    Call,
    mixed_call,
    random_prompt,
    zipf,
)

from lorakit import Engine
from lorakit.base.options import DEFAULT_MODEL

_FEW = len(ADAPTER_NAMES)
_CLIENTS = 16
_DECODE_STEPS = 16
_MEMORY_READINGS = 10


def small_adapters(files: Files, count: int) -> Path:
    """A folder of exactly this many distinct rank-8 adapters on q_proj and v_proj."""
    folder = files.work / f"rank-8-times-{count}"
    write_adapters(files.config, folder, count, 8, ("q_proj", "v_proj"))
    return folder


def zipf_names(generator: random.Random, adapters: int, exponent: float, count: int) -> list[str]:
    return [f"a{index}" for index in zipf(generator, adapters, exponent, count)]


def touch(engine: Engine, names: list[str]) -> None:
    """The prompt fills no block, so it leaves nothing in the prefix cache."""
    in_process.run(engine, [Call(name, [1000], 1) for name in names], _CLIENTS)


def fill_room(engine: Engine, arguments: argparse.Namespace) -> None:
    """Fill it, then let traffic settle which adapters it holds."""
    touch(engine, [f"a{index}" for index in reversed(range(arguments.room))])
    touch(engine, zipf_names(random.Random("warm-up"), arguments.adapters, arguments.exponent, 3 * arguments.room))


def tokens_per_second(engine: Engine, adapters: int, arguments: argparse.Namespace, pair: int) -> float:
    generator = random.Random(pair)
    names = zipf_names(generator, adapters, arguments.exponent, arguments.requests)
    calls = [mixed_call(generator, name) for name in names]
    return len(calls) * MIXED_NEW_TOKENS / seconds(in_process.run, engine, calls, _CLIENTS)


def measure_throughput(files: Files, arguments: argparse.Namespace) -> None:
    """Both sides draw by Zipf's law, so the few also share more adapters within a batch."""
    with Engine(files.model, speculative="off", adapter_dir=small_adapters(files, _FEW)) as few:
        touch(few, ADAPTER_NAMES)
        room_bytes = few.stats()["adapter_bytes"] * arguments.room // _FEW
        with Engine(
            speculative="off",
            model=files.model,
            adapter_dir=small_adapters(files, arguments.adapters),
            adapter_memory=room_bytes,
        ) as many:
            fill_room(many, arguments)
            actions: list[str] = []
            many.on("adapter", lambda event: actions.append(event.action))
            few_rates, many_rates = interleaved(
                partial(tokens_per_second, few, _FEW, arguments),
                partial(tokens_per_second, many, arguments.adapters, arguments),
                arguments.pairs,
            )
            resident = many.stats()["adapters_resident"]
    print(f"# {actions.count('load')} loads in {arguments.pairs * arguments.requests} requests; {resident} resident")
    report(f"{_FEW} adapters, all resident", few_rates, "tokens/s")
    report(f"{arguments.adapters} adapters, room for {arguments.room}", many_rates, "tokens/s")
    report("many over few", ratios(many_rates, few_rates), "x")


def measure_start(files: Files, arguments: argparse.Namespace) -> None:
    def time_to_healthy(folder: Path, pair: int) -> float:
        with contenders.lorakit_with(files, ["--adapter-dir", str(folder)]) as server:
            return server.seconds_to_healthy

    few, many = (partial(time_to_healthy, small_adapters(files, count)) for count in (_FEW, arguments.adapters))
    few_times, many_times = interleaved(few, many, arguments.pairs)
    report(f"to healthy with {_FEW} adapters on disk", few_times, "s")
    report(f"to healthy with {arguments.adapters} adapters on disk", many_times, "s")


def time_first_use(engine: Engine, name: str, generator: random.Random) -> tuple[float, float, float]:
    """Milliseconds to the first token with the adapter cold and then resident, and for one decode step."""
    cold, warm, longer = (
        Call(name, random_prompt(generator, MIXED_PROMPT_TOKENS), new) for new in (1, 1, 1 + _DECODE_STEPS)
    )
    cold_seconds, warm_seconds = seconds(in_process.send, engine, cold), seconds(in_process.send, engine, warm)
    answer = in_process.send(engine, longer)
    engine.unload_adapter(name)
    return 1000 * cold_seconds, 1000 * warm_seconds, 1000 * token_seconds(answer)


def measure_cold(files: Files, arguments: argparse.Namespace) -> None:
    generator = random.Random("cold")
    names = [ADAPTER_NAMES[index % _FEW] for index in range(1 + arguments.cold_loads)]
    with Engine(files.model, speculative="off", adapter_dir=files.work) as engine:
        _warm_up, *trials = [time_first_use(engine, name, generator) for name in names]
    cold, warm, step = map(list, zip(*trials, strict=True))
    report("first token, rank-16 adapter cold", cold, "ms")
    report("first token, rank-16 adapter resident", warm, "ms")
    report("one decode step", step, "ms")
    report("a cold adapter adds", ratios(differences(cold, warm), step), "decode steps")


def measure_replacements(files: Files, arguments: argparse.Namespace) -> None:
    folder, readings = small_adapters(files, arguments.adapters), []
    interval = max(1, arguments.replacements // _MEMORY_READINGS)
    with Engine(files.model) as engine:
        for index in range(1 + arguments.replacements):
            engine.load_adapter("swapped", folder / f"a{index % arguments.adapters}")
            in_process.send(engine, Call("swapped", [1000], 1))
            if index % interval == 0 or index == arguments.replacements:
                readings.append(f"{index}: {psutil.Process().memory_info().rss / MEBIBYTE:.1f}")
    print(f"resident MiB after each number of replacements: {', '.join(readings)}", flush=True)


# Replacements go first: memory that another part had freed could hide a leak.
PARTS = {
    "replacements": measure_replacements,
    "throughput": measure_throughput,
    "start": measure_start,
    "cold": measure_cold,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS, help="what to measure")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id")
    parser.add_argument("--adapters", type=int, default=2000, help="how many are on disk")
    parser.add_argument("--room", type=int, default=100, help="how many fit in adapter_memory")
    parser.add_argument("--exponent", type=float, default=1.0, help="of Zipf's law, by which requests choose")
    parser.add_argument("--requests", type=int, default=48, help="in each timed run")
    parser.add_argument("--pairs", type=int, default=4, help="of timed runs, and of start-ups")
    parser.add_argument("--cold-loads", type=int, default=16, help="how many first uses to time")
    parser.add_argument("--replacements", type=int, default=1000, help="of one name's weights")
    arguments = parser.parse_args()
    if arguments.room > arguments.adapters:
        parser.error("--room cannot exceed --adapters")
    files = prepare(arguments.model)
    for part in arguments.parts:
        PARTS[part](files, arguments)


if __name__ == "__main__":
    main()
