"""What the server costs beyond a floor: a process that imports torch and loads the model's config and tokenizer.

The server has the race's 16 adapters. The memory part reads /proc, and so needs Linux.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import contenders, workloads
from harness.files import Files, head_size, prepare
from harness.measuring import MEBIBYTE, differences, interleaved, ratios, report, seconds

from lorakit.base.batch import BLOCK_TOKENS, blocks_for
from lorakit.base.options import DEFAULT_MODEL

_FLOOR = """
import sys, torch
from transformers import AutoConfig, AutoTokenizer
config, tokenizer = AutoConfig.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
"""
_SLACK_BYTES = 100 * MEBIBYTE
_WEIGHT_ALLOWANCE = 1.3
_BFLOAT16_BYTES = 2


@contextmanager
def floor_process(files: Files) -> Iterator[int]:
    """Yields its id once it has loaded everything."""
    command = [sys.executable, "-c", _FLOOR, files.model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        if process.stdout.readline() != "ready\n":
            raise RuntimeError("the floor process failed")
        yield process.pid


def peak_bytes(process_id: int) -> int:
    # Not getrusage, whose figure for a child starts at the size of its parent.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process_id}/status").read_text())[1])


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def block_bytes(config: dict) -> int:
    values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size(config)
    return BLOCK_TOKENS * values * _BFLOAT16_BYTES


def blocks_needed(calls: list[workloads.Call]) -> tuple[int, int]:
    """The most that are in use while the calls run, and the full ones that stay cached. A shared one counts once."""
    prefixes, in_use, cached = set(), 0, 0
    for call in calls:
        ends = range(BLOCK_TOKENS, len(call.prompt) + 1, BLOCK_TOKENS)
        prefixes |= {(call.adapter, *call.prompt[:end]) for end in ends}
        rest = len(call.prompt) % BLOCK_TOKENS + call.new_tokens - 1  # the last token is never computed
        in_use, cached = in_use + blocks_for(rest), cached + rest // BLOCK_TOKENS
    return len(prefixes) + in_use, len(prefixes) + cached


def report_memory(moment: str, peak: int, allowances: dict[str, float]) -> None:
    budget = sum(allowances.values())
    terms = " + ".join(f"{name} {size / MEBIBYTE:.0f}" for name, size in allowances.items())
    verdict = "within" if peak <= budget else "OVER"
    print(f"peak {moment:15} {peak / MEBIBYTE:5.0f} MiB, {verdict} {budget / MEBIBYTE:.0f} = {terms}", flush=True)


def measure_memory(files: Files, arguments: argparse.Namespace) -> None:
    with floor_process(files) as process_id:
        allowances = {"floor": peak_bytes(process_id), "slack": _SLACK_BYTES}
    allowances[f"{_WEIGHT_ALLOWANCE} x weights"] = _WEIGHT_ALLOWANCE * stored_bytes(files.model)
    allowances["adapters"] = sum(map(stored_bytes, files.adapters.values()))
    with contenders.lorakit(files) as server:
        report_memory("when healthy", peak_bytes(server.process_id), allowances)
        cached_before = 0
        for seed, name in enumerate(arguments.workloads):
            workload = workloads.build(name, seed)
            server(workload.calls, workload.clients)
            in_use, cached = blocks_needed(workload.calls)
            allowances["KV cache"] = (cached_before + in_use) * block_bytes(files.config)
            report_memory(f"after {name}", peak_bytes(server.process_id), allowances)
            cached_before += cached


def measure_start(files: Files, arguments: argparse.Namespace) -> None:
    def floor(pair: int) -> float:
        started = time.perf_counter()
        with floor_process(files):
            return time.perf_counter() - started

    def server(pair: int) -> float:
        with contenders.lorakit(files) as running:
            return running.seconds_to_healthy

    floor_times, server_times = interleaved(floor, server, arguments.rounds)
    report("floor process, to ready", floor_times, "s")
    report("server, to healthy", server_times, "s")
    report("server less floor", differences(server_times, floor_times), "s")


def measure_against_baseline(files: Files, arguments: argparse.Namespace) -> None:
    """Needs LORAKIT_BASELINE, as in the race."""
    peaks: dict[str, list[float]] = {"lorakit": [], "baseline": []}

    def start(who: str, pair: int) -> float:
        with contenders.ALL[who](files) as running:
            peaks[who].append(peak_bytes(running.process_id) / MEBIBYTE)
            return running.seconds_to_healthy

    times = interleaved(partial(start, "lorakit"), partial(start, "baseline"), arguments.rounds)
    report("time to healthy, over the baseline's", ratios(*times), "x")
    for (who, sizes), own_times in zip(peaks.items(), times, strict=True):
        report(f"{who}, to healthy", own_times, "s")
        report(f"{who}, peak when healthy", sizes, "MiB")


def measure_help(files: Files, arguments: argparse.Namespace) -> None:
    show_help = partial(subprocess.run, [contenders.LORAKIT, "--help"], check=True, stdout=subprocess.DEVNULL)
    report("lorakit --help", [seconds(show_help) for _ in range(arguments.rounds)], "s")


PARTS = {"memory": measure_memory, "start": measure_start, "help": measure_help, "baseline": measure_against_baseline}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["memory", "start", "help"], choices=PARTS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the hub id of a model stored in bfloat16")
    parser.add_argument("--workloads", nargs="+", default=["mixed", "document"], choices=workloads.NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    files = prepare(arguments.model)
    for part in arguments.parts:
        PARTS[part](files, arguments)


if __name__ == "__main__":
    main()
