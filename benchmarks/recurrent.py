"""The speed of models with recurrent state, on random weights in the shapes of published ones.

The workloads are race.py's, on 16 adapters of rank 16 on every projection. The part `llama` needs
benchmarks/install-llama. Run it once with --prepare, and then on an idle machine.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import bandwidth
import race
from harness import contenders, in_process, llama, workloads
from harness.files import Files, prepare
from harness.measuring import ratios, report, seconds, token_seconds
from harness.workloads import Call, Run, time_workload
from random_models import SHAPES, random_model

from lorakit import Engine
from lorakit.backends.cpu.backend import CpuExecutor
from lorakit.models.layers.recurrent import RecurrentMixer

_PARTS = ["bandwidth", "context", "peft", "llama"]
# llama.cpp never batches different adapters, so a part of `mixed` gives the time of the whole.
_LLAMA_REQUESTS = 4
_CONTEXTS = (64, 4096)
_TIMED_TOKENS = 32

# For each workload, the seconds of each round.
Times = dict[str, list[float]]


def two_questions(run: Run, seed: int) -> dict[str, float]:
    """On one document of 2,048 tokens, to the first token of each answer."""
    workload = workloads.build("warm", seed)
    return {"first question": seconds(run, [workload.primer], 1), "second question": seconds(run, workload.calls, 1)}


def time_lorakit(files: Files, rounds: int) -> Times:
    with contenders.lorakit(files) as run:
        race.warm_up("lorakit", run)
        each_round = [
            {name: time_workload(run, name, seed) for name in ("solo", "mixed")} | two_questions(run, seed)
            for seed in range(rounds)
        ]
    times = {name: [each[name] for each in each_round] for name in each_round[0]}
    for name, figures in times.items():
        report(f"lorakit {name}", figures, "s")
    report("first question over second", ratios(times["first question"], times["second question"]), "x")
    return times


def time_peft(files: Files) -> dict[str, float]:
    with contenders.peft(files) as run:
        race.warm_up("peft", run)
        first_question = workloads.build("warm", seed=0).primer
        return {"mixed": time_workload(run, "mixed", seed=0), "first question": seconds(run, [first_question], 1)}


def time_llama(files: Files) -> dict[str, float]:
    with contenders.llama_server(files, slots=1) as run:
        calls = workloads.build("mixed", seed=0).calls
        run([Call(call.adapter, calls[-1].prompt[:8], 2) for call in calls[:_LLAMA_REQUESTS]], 1)  # warms up
        mixed = len(calls) / _LLAMA_REQUESTS * seconds(run, calls[:_LLAMA_REQUESTS], _LLAMA_REQUESTS)
        return {"solo": time_workload(run, "solo", seed=0), "mixed": mixed} | two_questions(run, seed=0)


def compare(who: str, theirs: dict[str, float], ours: Times) -> None:
    for name, taken in theirs.items():
        report(f"{who} {name}", [taken], "s")
        report(f"{name}: {who} over lorakit", [taken / each for each in ours[name]], "x")


@contextmanager
def timing_recurrent_layers() -> Iterator[list[float]]:
    """The seconds that each step spends in them. A pass's queue is run before and after each such layer."""
    steps: list[float] = []
    run_layer = RecurrentMixer.forward

    def forward(executor, batch):
        steps.append(0.0)
        ops = executor.backend.begin(batch, executor.cache)
        return ops.read(executor.network.logits(ops, batch))

    def timed_layer(mixer, stream, is_last):
        stream.ops.read(stream.hidden)
        started = time.perf_counter()
        has_work = run_layer(mixer, stream, is_last)
        stream.ops.read(stream.hidden)
        steps[-1] += time.perf_counter() - started
        return has_work

    with patch.object(CpuExecutor, "forward", forward), patch.object(RecurrentMixer, "forward", timed_layer):
        yield steps


def measure_contexts(files: Files, rounds: int) -> None:
    generator = random.Random(0)
    calls = [Call("a0", workloads.random_prompt(generator, length), _TIMED_TOKENS + 1) for length in _CONTEXTS]
    whole: dict[int, list[float]] = {length: [] for length in _CONTEXTS}
    recurrent: dict[int, list[float]] = {length: [] for length in _CONTEXTS}
    with Engine(files.model, speculative="off", adapters={"a0": files.adapters["a0"]}) as engine:
        for call in calls * rounds:  # only the first round computes the prompts
            whole[len(call.prompt)].append(1000 * token_seconds(in_process.send(engine, call)))
            with timing_recurrent_layers() as steps:
                in_process.send(engine, call)
            recurrent[len(call.prompt)].append(1000 * statistics.median(steps[-_TIMED_TOKENS:]))
    for length in _CONTEXTS:
        report(f"a token after {length}", whole[length], "ms")
        report("  of which in recurrent layers", recurrent[length], "ms")


def measure(files: Files, parts: list[str], rounds: int) -> None:
    if "bandwidth" in parts:
        bandwidth.measure(files, rounds)
    if "context" in parts:
        measure_contexts(files, rounds)
    peers = {who: run for who, run in {"peft": time_peft, "llama": time_llama}.items() if who in parts}
    if peers:
        ours = time_lorakit(files, rounds)
        for who, time_peer in peers.items():
            compare(who, time_peer(files), ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--parts", nargs="+", default=_PARTS, choices=_PARTS)
    parser.add_argument("--rounds", type=int, default=2, help="of lorakit. A peer runs once")
    parser.add_argument("--prepare", action="store_true", help="only write the models, adapters and GGUF files")
    arguments = parser.parse_args()

    for shape in arguments.shapes:
        print(f"# {shape}, with random weights", flush=True)
        files = prepare(str(random_model(shape)))
        if "llama" in arguments.parts:
            llama.base(files)
            llama.adapters(files)
        if not arguments.prepare:
            measure(files, arguments.parts, arguments.rounds)


if __name__ == "__main__":
    main()
