"""A quantised base against lorakit's 16-bit one and llama.cpp's nearest format, with rank-16 adapters.

speed   The race's workloads over HTTP. If LORAKIT_BASELINE names another lorakit command, it runs `solo` too.
error   The mean KL divergence from float32 PEFT on the full base, on real text.
memory  The peak while loading, over the packed weights and the floor. It reads /proc, and so needs Linux.
large   A random NF4 model of Llama-3-8B's shape, which takes 6 GB of disk while it runs.

The first two need benchmarks/install-llama, and the gguf and diskcache packages.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from footprint import floor_process, peak_bytes
from harness import contenders, llama, random_nf4
from harness.files import CACHE, PROJECTIONS, Files, prepare, write_adapters
from harness.measuring import MEBIBYTE, ratios, report
from harness.speculation_prompts import EDITS
from harness.workloads import time_workload
from race import warm_up

from lorakit import Engine
from lorakit.base.machine import usable_cores

ADAPTER = "a0"
# Each position comes back as a dict of the whole vocabulary, which is slow.
TEXT_TOKENS = 128
LLAMA_FORMATS = {"nf4": "Q4_K_M", "int8": "Q8_0"}
# `solo` is short and has the narrowest margins, while a round of llama.cpp's `mixed` takes minutes on two cores.
SOLO_ROUNDS_FOR_EACH = 2

_LOADER = """
import json, sys
from lorakit import Engine
with Engine(sys.argv[1], **json.loads(sys.argv[2])) as engine:
    print(engine.stats()["weight_bytes"], flush=True)
    for adapter in sys.stdin:
        answer = engine.generate(list(range(1000, 1064)), adapter=adapter.strip(), max_tokens=17, ignore_eos=True)
        print(answer.first_token_seconds, (answer.total_seconds - answer.first_token_seconds) / 16, flush=True)
"""


def measure_speed(files: Files, arguments: argparse.Namespace) -> None:
    ours = arguments.quantize
    peer = LLAMA_FORMATS[ours]
    baseline = ["baseline"] if "LORAKIT_BASELINE" in os.environ else []
    rivals = {"solo": ["lorakit", peer, *baseline], "mixed": [peer], "prefill": ["lorakit"]}
    with ExitStack() as stack:
        runs = {who: stack.enter_context(contenders.ALL[who](files)) for who in [ours, *rivals["solo"]]}
        for who, run in runs.items():
            warm_up(who, run)
        for name in arguments.workloads:
            seeds = range(arguments.rounds * (SOLO_ROUNDS_FOR_EACH if name == "solo" else 1))
            rounds = [{who: time_workload(runs[who], name, seed) for who in [ours, *rivals[name]]} for seed in seeds]
            times = {who: [each[who] for each in rounds] for who in rounds[0]}
            for who, figures in times.items():
                report(f"{who:8} {name}", figures, "s")
            for who in rivals[name]:
                report(f"{name}: {who} over {ours}", ratios(times[who], times[ours]), "x")


def our_logprobs(files: Files, text: list[int], **options: str) -> torch.Tensor:
    width = files.config["vocab_size"]
    with Engine(files.model, adapters={ADAPTER: files.adapters[ADAPTER]}, **options) as engine:
        print(f"# {options or 'lorakit'}: {engine.stats()['weight_bytes'] / MEBIBYTE:.0f} MiB of weights", flush=True)
        scored = engine.generate(text, adapter=ADAPTER, max_tokens=0, prompt_logprobs=True, top_logprobs=width)
    logprobs = np.empty((len(text) - 1, width), np.float32)
    for target, row in zip(logprobs, scored.prompt_top_logprobs[1:], strict=True):
        target[np.fromiter(row, np.int64)] = np.fromiter(row.values(), np.float32)
    return torch.from_numpy(logprobs)


def llama_logprobs(files: Files, text: list[int], kind: str) -> torch.Tensor:
    sys.path.append(str(llama.PACKAGE))
    from llama_cpp import Llama

    base = llama.converted_base(files, kind)
    print(f"# {kind}: {base.stat().st_size / MEBIBYTE:.0f} MiB of weights", flush=True)
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), usable_cores())
    peer = Llama(str(base), lora_path=str(llama.adapter(files, ADAPTER)), logits_all=True, verbose=False, **threads)
    peer.eval(text)
    return torch.tensor(peer.scores[: len(text) - 1]).log_softmax(-1)


@torch.no_grad()
def peft_logprobs(files: Files, text: list[int]) -> torch.Tensor:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(files.model, dtype=torch.float32)
    tuned = PeftModel.from_pretrained(base, files.adapters[ADAPTER])
    return tuned(torch.tensor([text])).logits[0, :-1].log_softmax(-1)


def report_divergence(label: str, right: torch.Tensor, got: torch.Tensor) -> None:
    right = right.double().log_softmax(-1)
    divergence = (right.exp() * (right - got.double().log_softmax(-1))).sum(-1).mean()
    print(f"KL divergence, {label}: {divergence:.2e} over {len(right)} positions", flush=True)


def measure_error(files: Files, arguments: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    ours = arguments.quantize
    peer = LLAMA_FORMATS[ours]
    text = AutoTokenizer.from_pretrained(files.model).encode("\n\n".join(EDITS))[:TEXT_TOKENS]
    right = peft_logprobs(files, text)
    report_divergence("lorakit", right, our_logprobs(files, text))
    report_divergence(peer, right, llama_logprobs(files, text, peer))
    quantized = our_logprobs(files, text, quantize=ours)
    report_divergence(ours, right, quantized)
    if ours == "nf4":
        # For a QLoRA adapter, it is the NF4 base that is right.
        exact = our_logprobs(files, text, quantize=ours, dtype="float32")
        report_divergence("nf4, from nf4 in float32", exact, quantized)


@contextmanager
def loaded(model: Path, **options: object) -> Iterator[tuple[subprocess.Popen, int]]:
    """A process with an engine, and the bytes of its weights. It answers for each adapter's name that it is sent."""
    command = [sys.executable, "-c", _LOADER, model, json.dumps(options)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        if not line:
            raise RuntimeError("the model did not load")
        yield process, int(line)


def report_loading(label: str, files: Files, peak: int, weights: int) -> None:
    with floor_process(files) as process_id:
        floor = peak_bytes(process_id)
    sizes = f"{peak / MEBIBYTE:.0f} MiB, with weights of {weights / MEBIBYTE:.0f} and a floor of {floor / MEBIBYTE:.0f}"
    print(f"{label}, peak while loading: {sizes}")
    print(f"{label}, peak over weights and floor: {peak / (weights + floor):.2f} x")
    print(f"{label}, peak less floor, over weights: {(peak - floor) / weights:.2f} x", flush=True)


def measure_memory(files: Files, arguments: argparse.Namespace) -> None:
    with loaded(files.model, quantize=arguments.quantize) as (process, weights):
        peak = peak_bytes(process.pid)
    report_loading(arguments.quantize, files, peak, weights)


def measure_large(files: Files, arguments: argparse.Namespace) -> None:
    config = random_nf4.LLAMA_3_8B | {"num_hidden_layers": arguments.large_layers}
    # Not in the usual temporary folder, which may be memory.
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder = Path(name)
        random_nf4.write_model(config, files.model, folder)
        write_adapters(config, folder, 1, 16, PROJECTIONS)
        with loaded(folder, adapters={ADAPTER: str(folder / ADAPTER)}, speculative="off") as (process, weights):
            loading_peak = peak_bytes(process.pid)
            print(ADAPTER, file=process.stdin, flush=True)
            first, later = map(float, process.stdout.readline().split())
            peak = peak_bytes(process.pid)
    label = f"8B shape with {arguments.large_layers} layers"
    report_loading(label, files, loading_peak, weights)
    print(f"{label}, a prompt of 64 tokens: {first:.2f} s, and then {later:.3f} s for each token")
    print(f"{label}, peak after answering: {peak / 1e9:.2f} GB", flush=True)


PARTS = {"speed": measure_speed, "error": measure_error, "memory": measure_memory, "large": measure_large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads = ["solo", "mixed", "prefill"]
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a hub id")
    parser.add_argument("--quantize", default="nf4", choices=LLAMA_FORMATS)
    parser.add_argument("--workloads", nargs="+", default=workloads, choices=workloads)
    parser.add_argument("--rounds", type=int, default=1, help=f"solo runs {SOLO_ROUNDS_FOR_EACH} times as many")
    parser.add_argument("--large-layers", type=int, default=random_nf4.LLAMA_3_8B["num_hidden_layers"])
    arguments = parser.parse_args()
    files = prepare(arguments.model)
    for part in arguments.parts:
        PARTS[part](files, arguments)


if __name__ == "__main__":
    main()
