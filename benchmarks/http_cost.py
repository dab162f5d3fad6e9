"""What HTTP costs: the race's `mixed` workload through `lorakit serve`, and on an engine in this process."""

import argparse
from functools import partial

from harness import contenders, in_process, workloads
from harness.files import prepare
from harness.measuring import interleaved, ratios, report
from harness.workloads import time_workload

from lorakit import Engine
from lorakit.base.options import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id")
    parser.add_argument("--pairs", type=int, default=10)
    arguments = parser.parse_args()

    files = prepare(arguments.model)
    with contenders.lorakit(files) as server, Engine(files.model, speculative="off", adapters=files.adapters) as engine:

        def direct(calls: list[workloads.Call], clients: int) -> list[str]:
            return [completion.text for completion in in_process.run(engine, calls, clients)]

        first = workloads.build("mixed", seed=-1)  # also warms both up
        if server(first.calls, first.clients) != direct(first.calls, first.clients):
            raise SystemExit("The server and the engine gave different answers, so their times do not compare.")
        sides = (partial(time_workload, run, "mixed") for run in (direct, server))
        direct_times, served_times = interleaved(*sides, arguments.pairs)
    report("mixed, in this process", direct_times, "s")
    report("mixed, over HTTP", served_times, "s")
    report("HTTP over in-process", ratios(served_times, direct_times), "x")


if __name__ == "__main__":
    main()
