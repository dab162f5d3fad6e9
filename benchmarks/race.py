"""Time the same workloads on lorakit and its peers, one contender after another.

All run 16 seeded rank-16 adapters on the --targets, greedy and without speculation. Keep the machine idle.
llama1, llama16 and openvino need benchmarks/install-llama. openvino runs no adapter, and also needs openvino-genai.
Q4_K_M and Q8_0 are llama1 on quantised weights.
int8 and nf4 are lorakit with --quantize, and baseline is the lorakit command that LORAKIT_BASELINE names.
The variables LORAKIT and VLLM name other executables, and LORAKIT_FLAGS and VLLM_FLAGS add flags.
"""

import argparse
import json
import statistics
from contextlib import ExitStack

from harness import contenders, llama, workloads
from harness.files import TARGETS, Files, prepare
from harness.measuring import ratios, report
from harness.workloads import time_workload

from lorakit.base.options import DEFAULT_MODEL

_FEWEST_DIFFERENT_ANSWERS = 4
# What --contested leaves out: where a peer takes over 1.5 times as long as another, and all but
# the three plain workloads for OpenVINO and int8.
_UNCONTESTED = {
    "llama1": ("same", "prefill"),
    "llama16": ("document",),
    "peft": ("solo", "mixed", "document", "warm"),
    "openvino": ("mixed", "document", "warm"),
    "int8": ("mixed", "document", "warm"),
}

# For each contender and workload, the seconds of each round.
Times = dict[str, dict[str, list[float]]]


def warm_up(who: str, run: workloads.Run) -> None:
    """Touch every adapter, and refuse to time a contender on which they make no difference."""
    prompt = workloads.build("solo", seed=-1).calls[0].prompt
    calls = [workloads.Call(name, prompt, 8) for name in workloads.ADAPTER_NAMES]
    different = len(set(run(calls, len(calls))))
    summary = f"{who}: {len(calls)} adapters gave {different} different answers"
    if different < _FEWEST_DIFFERENT_ANSWERS and who not in contenders.WITHOUT_ADAPTERS:
        raise SystemExit(summary)
    print(f"# {summary}", flush=True)


def time_contenders(everyone: list[str], files: Files, names: list[str], seeds: range, contested: bool) -> Times:
    """All are started, and then take turns, so that the machine's drift falls on each alike."""
    times: Times = {who: {} for who in everyone}
    with ExitStack() as stack:
        runs = {who: stack.enter_context(contenders.ALL[who](files)) for who in everyone}
        for who, run in runs.items():
            warm_up(who, run)
        for name in names:
            entrants = [who for who in everyone if not (contested and name in _UNCONTESTED.get(who, ()))]
            rounds = [{who: time_workload(runs[who], name, seed) for who in entrants} for seed in seeds]
            for who in entrants:
                times[who][name] = [each[who] for each in rounds]
                report(f"{who:8} {name}", times[who][name], "s")
    return times


def compare(times: Times) -> None:
    """Each round's time over lorakit's in the same round. Of the peers, only the fastest counts."""
    for name, ours in times.get("lorakit", {}).items():
        entrants = [who for who in times if who != "lorakit" and name in times[who]]
        peers = [who for who in entrants if who in contenders.PEERS]
        others = [who for who in entrants if who not in peers]
        fastest = sorted(peers, key=lambda who: statistics.median(times[who][name]))[:1]
        for who in fastest + others:
            report(f"{name}: {who} over lorakit", ratios(times[who][name], ours), "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("who", nargs="+", choices=contenders.ALL)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--targets", default="all", choices=TARGETS, help="all is every linear layer but the head")
    parser.add_argument("--prepare", action="store_true", help="only write the adapters and the GGUF files")
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interleave", action="store_true", help="take turns in each round, for a narrow margin")
    parser.add_argument("--contested", action="store_true", help="skip a peer where it is known to be far behind")
    arguments = parser.parse_args()

    files = prepare(arguments.model, arguments.targets)
    if arguments.prepare:
        if any(who.startswith("llama") for who in arguments.who):
            llama.base(files)
            llama.adapters(files)
        return
    seeds = range(arguments.seed, arguments.seed + arguments.rounds)
    times: Times = {}
    for together in [arguments.who] if arguments.interleave else [[who] for who in arguments.who]:
        times |= time_contenders(together, files, arguments.workloads, seeds, arguments.contested)
    compare(times)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
