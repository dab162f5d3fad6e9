"""What neighbours cost: 16 adapters over one, and how long a new long prompt keeps a running answer waiting."""

import argparse
from functools import partial
from itertools import pairwise

from harness import in_process, workloads
from harness.files import prepare
from harness.measuring import interleaved, ratios, report
from harness.workloads import time_workload

from lorakit import Engine, Request
from lorakit.base.options import DEFAULT_MODEL


def longest_wait(engine: Engine, seed: int) -> float:
    """Between two tokens of a chat, while the race's `prefill` runs beside it."""
    (chat,), (document,) = (workloads.build(name, seed).calls for name in ("solo", "prefill"))
    engine.clear_cache()
    with engine.trace() as trace:
        requests = [Request(chat.prompt, max_tokens=64), Request(document.prompt, max_tokens=1)]
        talker, _ = engine.generate(requests, adapter=chat.adapter, ignore_eos=True)
    times = [event.time for event in trace.events if event.kind == "decode" and event.request_id == talker.id]
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id")
    files = prepare(parser.parse_args().model)
    opened = partial(Engine, files.model, speculative="off", adapters=files.adapters)
    with opened() as engine:
        run = partial(in_process.run, engine)
        times = interleaved(*(partial(time_workload, run, name) for name in ("mixed", "same")), 10)
    report("mixed over same", ratios(*times), "x")
    for tokens in (256, 64):
        with opened(max_batch_tokens=tokens) as engine:
            report(f"longest wait, max_batch_tokens={tokens}", [longest_wait(engine, seed) for seed in range(3)], "s")


if __name__ == "__main__":
    main()
