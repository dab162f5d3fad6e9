"""How much of this machine's memory bandwidth one request uses while it writes its answer, on any model.

It counts the weights and the adapter, and not the KV cache. Of a mixture's experts only those that a token takes
are counted, and of an embedding that is not also the head, nothing. Needs a C++ compiler with OpenMP.
"""

import argparse
import tempfile

from harness import in_process, workloads
from harness.files import TARGETS, Files, prepare, skeleton
from harness.measuring import MEBIBYTE, report, token_seconds
from limits import Machine

from lorakit import Engine
from lorakit.base.options import DEFAULT_MODEL


def weights_read(files: Files, engine: Engine) -> float:
    """The bytes of the base that one token reads."""
    model = skeleton(files.config)
    stored = engine.stats()["weight_bytes"]
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    table = model.get_input_embeddings().weight
    if table is not model.get_output_embeddings().weight:
        stored -= table.numel() * model.dtype.itemsize  # it is never rounded
        count -= table.numel()
    unread = 0.0
    for name, stack in model.named_parameters():
        if ".experts." in name and stack.ndim == 3:
            unread += stack.numel() * (1 - model.config.num_experts_per_tok / len(stack))
    return stored * (1 - unread / count)


def measure(files: Files, rounds: int) -> None:
    adapters = {"a0": files.adapters["a0"]}
    with tempfile.TemporaryDirectory() as folder, Engine(files.model, speculative="off", adapters=adapters) as engine:
        machine = Machine(folder)
        in_process.send(engine, workloads.build("solo", -1).calls[0])  # warms up
        read = weights_read(files, engine) + engine.stats()["adapter_bytes"]
        print(f"# {engine.stats()['cpu_level']}: a token reads {read / MEBIBYTE:.0f} MiB of weights")
        bandwidths = []
        times = []
        for seed in range(rounds):
            bandwidths.append(machine.measure()[0])
            times.append(token_seconds(in_process.send(engine, workloads.build("solo", seed).calls[0])))
    report("the machine's bandwidth", [each / 1e9 for each in bandwidths], "GB/s")
    report("one request", [1 / each for each in times], "tokens/s")
    shares = [100 * read / time / bandwidth for time, bandwidth in zip(times, bandwidths, strict=True)]
    report("one request, of the bandwidth", shares, "%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--targets", default="all", choices=[each for each in TARGETS if each != "experts"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    measure(prepare(arguments.model, arguments.targets), arguments.rounds)


if __name__ == "__main__":
    main()
