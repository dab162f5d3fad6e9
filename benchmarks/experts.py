"""The speed of a model with experts: against the memory's bandwidth, llama.cpp, and transformers with PEFT.

Both races are `mixed` of race.py: 16 requests on 16 adapters of rank 16. Against llama.cpp these are on the attention,
and against PEFT on the experts too. Needs benchmarks/install-llama. Run it once with --prepare, and then on an idle
machine.
"""

import argparse
from dataclasses import replace

import bandwidth
import race
from harness import contenders, llama, workloads
from harness.files import Files, prepare
from harness.measuring import report, seconds

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# PEFT takes these requests one after another, so a part of the work gives the time of the whole.
_MERGED_REQUESTS = 2
_UNMERGED_TOKENS = (1, 3)


def against_llama(files: Files, rounds: int, peers: list[str]) -> None:
    times = race.time_contenders(["lorakit"], files, ["mixed"], range(rounds), contested=False)
    for who in peers:
        times |= race.time_contenders([who], files, ["mixed"], range(1), contested=False)
        report(f"attention adapters: {who} over lorakit", _over(times[who]["mixed"][0], times), "x")


def against_peft(files: Files, rounds: int) -> None:
    times = race.time_contenders(["lorakit"], files, ["mixed"], range(rounds), contested=False)
    calls = workloads.build("mixed", seed=0).calls
    adapters = {call.adapter: files.adapters[call.adapter] for call in calls[:_MERGED_REQUESTS]}
    tuned = contenders.load_in_peft(files.model, adapters, contenders.peft_dtype(), "cpu")

    contenders.generate_in_peft(tuned, [replace(calls[0], new_tokens=1)])  # warms up
    short, long = (
        seconds(contenders.generate_in_peft, tuned, [replace(calls[0], new_tokens=count)]) for count in _UNMERGED_TOKENS
    )
    token = (long - short) / (_UNMERGED_TOKENS[1] - _UNMERGED_TOKENS[0])
    unmerged = len(calls) * (short + token * (calls[0].new_tokens - _UNMERGED_TOKENS[0]))
    merged = len(calls) / _MERGED_REQUESTS * seconds(contenders.generate_merged, tuned, calls[:_MERGED_REQUESTS])

    for label, whole in [("peft", unmerged), ("peft, merging each", merged)]:
        report(f"{label}: mixed, from a part", [whole], "s")
        report(f"expert adapters: {label} over lorakit", _over(whole, times), "x")


def _over(peer: float, times: race.Times) -> list[float]:
    return [peer / ours for ours in times["lorakit"]["mixed"]]


def main() -> None:
    parts = ["bandwidth", "llama1", "llama16", "peft"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--rounds", type=int, default=3, help="of lorakit. A peer runs once")
    parser.add_argument("--prepare", action="store_true", help="only write the adapters and the GGUF files")
    arguments = parser.parse_args()

    on_attention = prepare(arguments.model, "attention")
    on_experts = prepare(arguments.model, "experts")
    peers = [who for who in arguments.parts if who.startswith("llama")]
    if peers:
        llama.base(on_attention)
        llama.adapters(on_attention)
    if arguments.prepare:
        return
    if "bandwidth" in arguments.parts:
        bandwidth.measure(on_attention, arguments.rounds)
    if peers:
        against_llama(on_attention, arguments.rounds, peers)
    if "peft" in arguments.parts:
        against_peft(on_experts, arguments.rounds)


if __name__ == "__main__":
    main()
