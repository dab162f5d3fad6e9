"""The CUDA backend's speed, offline, on a random model of a published shape. Llama-3-8B's needs a GPU of 40 GB."""

import argparse
import gc
import json
import random
from pathlib import Path

import torch
from harness import contenders
from harness.files import CACHE, TARGETS, write_adapters
from harness.measuring import interleaved, ratios, report, seconds
from harness.workloads import Call
from random_models import SHAPES as RECURRENT_SHAPES
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorakit import Engine, Request

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
GRANITE_1B_A400M = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 1 / 64,
    "max_position_embeddings": 131072,
}
SHAPES = {"Llama-3-8B": LLAMA_3_8B, "Granite-3.1-1B-A400M": GRANITE_1B_A400M, **RECURRENT_SHAPES}
TINY = LLAMA_3_8B | {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 1}
NAMES = [f"a{index}" for index in range(32)]
PROMPT_TOKENS, NEW_TOKENS, DOCUMENT_TOKENS = 64, 128, 4096


def write_files(work: Path, shape: dict, device: str) -> dict[str, Path]:
    """The model, and adapters of rank 16 on all of its layers' matrices. Gives the adapters."""
    folder = work / "model"
    if not (folder / "tokenizer.json").exists():
        with torch.device(device):
            config = AutoConfig.for_model(**shape)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(shape["vocab_size"])}, "w0"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    targets = TARGETS["experts" if "num_local_experts" in shape else "all"]
    write_adapters(json.loads((folder / "config.json").read_text()), work, len(NAMES), 16, targets)
    return {name: work / name for name in NAMES}


class Load:
    """Each call has new prompts, so none profits from the one before."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._random = random.Random(0)

    def prompt(self, tokens: int = PROMPT_TOKENS) -> list[int]:
        return [self._random.randrange(3, self._vocabulary) for _ in range(tokens)]

    def seconds(self, adapters: list[str | None], prefix: tuple[int, ...] = (), tokens: int = NEW_TOKENS) -> float:
        requests = [Request([*prefix, *self.prompt()], adapter=name) for name in adapters]
        return seconds(lambda: self._engine.generate(requests, max_tokens=tokens, ignore_eos=True))

    def step_seconds(self, adapters: list[str | None], prefix: tuple[int, ...] = ()) -> float:
        """Of decoding alone."""
        return (self.seconds(adapters, prefix) - self.seconds(adapters, prefix, tokens=1)) / (NEW_TOKENS - 1)


def copy_bandwidth(device: str) -> float:
    """Bytes a second, read and written. A copy reaches somewhat less than the data sheet's figure."""
    source = torch.zeros(2**30 if device == "cuda" else 2**24, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)

    def copy() -> None:
        for _ in range(20):
            target.copy_(source)
        target[0].item()

    return 40 * source.nbytes / min(seconds(copy) for _ in range(3))


def measure_lorakit(engine: Engine, load: Load, shape: dict, bandwidth: float, rounds: int) -> list[float]:
    """Gives the seconds of the load on 32 adapters."""
    base: list[str | None] = [None] * len(NAMES)
    load.seconds(list(NAMES))
    adapted, plain = interleaved(lambda _: load.seconds(list(NAMES)), lambda _: load.seconds(base), rounds)
    report("32 requests on 32 adapters", [len(NAMES) * NEW_TOKENS / each for each in adapted], "tokens/s")
    report("  over the same without adapters (target 0.8)", ratios(plain, adapted), "x")

    steps = [load.step_seconds([None]) for _ in range(rounds)]
    report("One request", [1 / each for each in steps], "tokens/s")
    if shape["model_type"] == "llama":
        # Of the embedding table, a step reads one row.
        read = engine.stats()["weight_bytes"] - 2 * shape["vocab_size"] * shape["hidden_size"]
        report("  share of the bandwidth (target 0.7)", [read / each / bandwidth for each in steps], "x")

    prefills = [load.seconds([None], tuple(load.prompt(DOCUMENT_TOKENS)), tokens=1) for _ in range(rounds)]
    report("A long prompt", [(DOCUMENT_TOKENS + PROMPT_TOKENS) / each for each in prefills], "tokens/s")

    document = tuple(load.prompt(DOCUMENT_TOKENS))
    load.seconds([None], document, tokens=1)
    report(
        "A step of 32 requests on one document", [1000 * load.step_seconds(base, document) for _ in range(rounds)], "ms"
    )
    return adapted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3-8B", help="only the default is raced against PEFT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--quantize", choices=["nf4"], help="for lorakit only: PEFT still runs in bfloat16")
    parser.add_argument("--bandwidth", type=float, help="the GPU's, in GB/s. By default that of a copy is measured")
    parser.add_argument("--tiny", action="store_true", help="only see that this program runs, on a CPU")
    arguments = parser.parse_args()
    shape, device, backend = SHAPES[arguments.shape], "cuda", arguments.backend
    if arguments.tiny:
        shape, device, backend = TINY, "cpu", "auto"
    elif not torch.cuda.is_available():
        raise SystemExit("torch finds no NVIDIA GPU.")
    work = CACHE / "gpu" / ("tiny" if arguments.tiny else arguments.shape)
    adapters = write_files(work, shape, device)

    bandwidth = 1e9 * arguments.bandwidth if arguments.bandwidth else copy_bandwidth(device)
    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{name}, {bandwidth / 1e9:.0f} GB/s, torch {torch.__version__}")
    options = {"device": device, "backend": backend, "quantize": arguments.quantize, "speculative": "off"}
    with Engine(work / "model", adapters=adapters, **options) as engine:
        load = Load(engine, shape["vocab_size"])
        ours = measure_lorakit(engine, load, shape, bandwidth, arguments.rounds)
    calls = [Call(name, load.prompt(), NEW_TOKENS) for name in NAMES]
    del engine, load
    gc.collect()
    if shape["model_type"] == "llama":
        race_peft(contenders.peft_runner(work / "model", adapters, torch.bfloat16, device), calls, ours)


def race_peft(run: contenders.Run, calls: list[Call], ours: list[float]) -> None:
    """It takes so long that one round is enough."""
    run([Call(call.adapter, call.prompt, 2) for call in calls], len(calls))
    theirs = seconds(run, calls, len(calls))
    report("32 adapters, over transformers + PEFT (target 10)", [theirs / each for each in ours], "x")


if __name__ == "__main__":
    main()
