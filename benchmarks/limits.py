"""Each workload of the race as a share of this machine's limits, split into kernels, Python and HTTP.

A step's limit is the longer of two times: reading its weights and KV cache once, and its multiplications at the
peak, which is that of int16 with AVX2 or AVX-512, and else of float32. Needs a C++ compiler with OpenMP.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from harness import in_process, workloads
from harness.files import Files, head_size, prepare
from harness.measuring import seconds
from harness.servers import Server

from lorakit import Engine
from lorakit.backends.cpu import _core
from lorakit.base.batch import BLOCK_TOKENS, Batch
from lorakit.base.machine import usable_cores
from lorakit.base.options import DEFAULT_MODEL
from lorakit.models.decoder import Decoder


class Machine:
    def __init__(self, folder: str) -> None:
        self._program = Path(folder, "limits")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-o", self._program]
        subprocess.run([os.environ.get("CXX", "c++"), Path(__file__).with_suffix(".cpp"), *flags], check=True)

    def measure(self) -> tuple[float, float]:
        """Bytes a second, and operations a second."""
        printed = subprocess.check_output([self._program], env=os.environ | {"OMP_NUM_THREADS": str(usable_cores())})
        bandwidth, rate = map(float, printed.split())
        return bandwidth, rate


class Meter:
    """Counts the work of every step from its batch, and times the compiled core."""

    def __init__(self, files: Files, engine: Engine) -> None:
        config, self._weight_bytes = files.config, engine.stats()["weight_bytes"]
        hidden, layers, size = config["hidden_size"], config["num_hidden_layers"], head_size(config)
        self._queries, self._keys = (layers * size * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        self._layers = hidden * (2 * self._queries + 2 * self._keys + 3 * layers * config["intermediate_size"])
        # Only rows that need logits go through the head, and through the last layer after its attention.
        last = hidden * (self._queries // layers + 3 * config["intermediate_size"])
        self._layers, self._head = self._layers - last, hidden * config["vocab_size"] + last
        self.batches: list[Batch] = []
        self.kernel_seconds = 0.0
        self._queued = 0.0
        logits = Decoder.logits
        compute = _core.Pass.compute

        def counted(decoder, ops, batch):
            self.batches.append(batch)
            rows = logits(decoder, ops, batch)
            self._queued = time.perf_counter()
            return rows

        def timed(ops, queue):
            """Queueing counts as Python's time, although the other threads compute meanwhile."""
            rows = compute(ops, queue)
            self.kernel_seconds += time.perf_counter() - self._queued
            return rows

        Decoder.logits = counted
        _core.Pass.compute = timed

    def work(self, batch: Batch) -> tuple[float, float]:
        """The bytes that it must read, and its operations."""
        adapters = {id(adapter): adapter.nbytes for span in batch.spans for adapter, _ in span.terms}
        blocks = {
            block for span in batch.spans for block in span.blocks[: (span.first_position + span.rows) // BLOCK_TOKENS]
        }
        weights = self._weight_bytes * (1 if batch.logit_rows else self._layers / (self._layers + self._head))
        products = len(batch.logit_rows) * self._head
        for span in batch.spans:
            seen = span.first_position + (span.rows + 1) / 2
            products += span.rows * (
                self._layers + sum(each.nbytes / 2 for each, _ in span.terms) + 2 * self._queries * seen
            )
        return weights + sum(adapters.values()) + len(blocks) * BLOCK_TOKENS * self._keys * 4, 2 * products


def one_round(engine: Engine, server: Server, meter: Meter, machine: Machine, name: str, seed: int) -> Counter:
    workload, (bandwidth, rate), times = workloads.build(name, seed), machine.measure(), []
    for run in (server, partial(in_process.run, engine)):
        engine.clear_cache()
        if workload.primer:
            run([workload.primer], 1)
        meter.batches, meter.kernel_seconds = [], 0.0
        whole = seconds(run, workload.calls, workload.clients)
        times.append((whole, whole - meter.kernel_seconds))
        if run is server:
            work = [meter.work(batch) for batch in meter.batches]
    (whole, outside), (_, python) = times
    return Counter(
        seconds=whole,
        kernels=1 - outside / whole,
        python=python / whole,
        http=(outside - python) / whole,
        bandwidth=sum(nbytes for nbytes, _ in work) / bandwidth / whole,
        multiply=sum(operations for _, operations in work) / rate / whole,
        limit=sum(max(nbytes / bandwidth, operations / rate) for nbytes, operations in work) / whole,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id")
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    files, shares = prepare(arguments.model), ("limit", "bandwidth", "multiply", "kernels", "python", "http")
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(files.model, speculative="off", adapters=files.adapters) as engine,
    ):
        machine, meter = Machine(folder), Meter(files, engine)
        server = Server(engine.serve(port=0).url, os.getpid(), 0.0, lambda name: {"model": name})
        server(workloads.build("solo", -1).calls, 1)  # warms up
        bandwidth, rate = machine.measure()
        print(f"# {engine.stats()['cpu_level']}: {bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} G operations/s")
        print(f"{'':9}{'seconds':>9}", *(f"{share:>9}" for share in shares))
        for name in arguments.workloads:
            rounds = [one_round(engine, server, meter, machine, name, seed) for seed in range(arguments.rounds)]
            median = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
            print(f"{name:9}{median['seconds']:9.3f}", *(f"{median[share]:9.0%}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
