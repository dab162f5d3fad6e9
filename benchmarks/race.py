"""Time the same workloads on lorakit and its peers, one contender after another.

All run 16 seeded rank-16 adapters on all seven projections, greedy and without speculation. Keep the machine idle.
llama1 and llama16 need benchmarks/install-llama and `pip install gguf`. The variables LORAKIT and VLLM name
other executables, and LORAKIT_FLAGS and VLLM_FLAGS add flags.
"""

import argparse
import json
import statistics
from contextlib import ExitStack

from harness import contenders, workloads
from harness.files import Files, prepare
from harness.measuring import report
from harness.workloads import time_workload

from lorakit.base.options import DEFAULT_MODEL

_FEWEST_DIFFERENT_ANSWERS = 4


def warm_up(run: workloads.Run) -> None:
    """Touch every adapter, and refuse to time a contender on which they make no difference."""
    prompt = workloads.build("solo", seed=-1).calls[0].prompt
    calls = [workloads.Call(name, prompt, 8) for name in workloads.ADAPTER_NAMES]
    different = len(set(run(calls, len(calls))))
    if different < _FEWEST_DIFFERENT_ANSWERS:
        raise SystemExit(f"{len(calls)} adapters gave only {different} different answers")
    print(f"# {len(calls)} adapters gave {different} different answers", flush=True)


def time_contenders(everyone: list[str], files: Files, names: list[str], seeds: range) -> dict[str, dict[str, float]]:
    """All are started, and then take turns, so that the machine's drift falls on each alike."""
    medians: dict[str, dict[str, float]] = {who: {} for who in everyone}
    with ExitStack() as stack:
        runs = {who: stack.enter_context(contenders.ALL[who](files)) for who in everyone}
        for run in runs.values():
            warm_up(run)
        for name in names:
            rounds = [{who: time_workload(run, name, seed) for who, run in runs.items()} for seed in seeds]
            for who in everyone:
                report(f"{who:8} {name}", times := [each[who] for each in rounds], "s")
                medians[who][name] = statistics.median(times)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("who", nargs="+", choices=contenders.ALL)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id")
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interleave", action="store_true", help="take turns in each round, for a narrow margin")
    arguments = parser.parse_args()

    files, seeds = prepare(arguments.model), range(arguments.seed, arguments.seed + arguments.rounds)
    medians = {}
    for together in [arguments.who] if arguments.interleave else [[who] for who in arguments.who]:
        medians |= time_contenders(together, files, arguments.workloads, seeds)
    if peers := [times for who, times in medians.items() if who != "lorakit"]:
        for name, ours in medians.get("lorakit", {}).items():
            print(f"{name:9} {min(times[name] for times in peers) / ours:5.2f}x the best peer in this run")
    print(json.dumps(medians))


if __name__ == "__main__":
    main()
