"""What a trace costs: the race's `mixed` workload in this process, with and without `engine.trace(path)`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from harness import in_process, workloads
from harness.files import prepare
from harness.measuring import interleaved, ratios, report, seconds

from lorakit import Engine
from lorakit.base.options import DEFAULT_MODEL


def time_mixed(engine: Engine, trace_file: Path | None, seed: int) -> float:
    """Opening and closing the trace are timed too, so that no writing is left out."""
    workload = workloads.build("mixed", seed)
    run = partial(in_process.run, engine, workload.calls, workload.clients)

    def run_traced() -> None:
        with engine.trace(trace_file):
            run()

    engine.clear_cache()  # both sides of a pair get the same prompts
    if trace_file is None:
        return seconds(run)
    trace_file.unlink(missing_ok=True)
    return seconds(run_traced)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id")
    parser.add_argument("--pairs", type=int, default=10)
    arguments = parser.parse_args()

    files = prepare(arguments.model)
    with (
        Engine(files.model, speculative="off", adapters=files.adapters) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        trace_file = Path(folder, "trace.jsonl")
        plain, traced = partial(time_mixed, engine, None), partial(time_mixed, engine, trace_file)
        traced(-1)  # warms up
        if not (lines := trace_file.read_text().splitlines()):
            raise SystemExit("The trace is empty, so its cost would mean nothing.")
        print(f"# one trace has {len(lines)} lines and {trace_file.stat().st_size} bytes", flush=True)
        plain_times, traced_times = interleaved(plain, traced, arguments.pairs)
    report("mixed", plain_times, "s")
    report("mixed, traced", traced_times, "s")
    report("traced over plain", ratios(traced_times, plain_times), "x")


if __name__ == "__main__":
    main()
