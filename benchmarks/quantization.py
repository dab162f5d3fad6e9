"""The int8 base against bfloat16 and llama.cpp's Q8_0, all with one adapter: the time for a token, and the error.

The error is the mean KL divergence from float32 PEFT on real text. Needs the gguf and diskcache packages.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import to_gguf
import torch
from files import CACHE, Files, prepare
from measuring import MEBIBYTE, interleaved, ratios, report, seconds
from peft import PeftModel
from speculation_prompts import EDITS
from transformers import AutoModelForCausalLM

from lorakit import Engine
from lorakit.machine import usable_cores

LLAMA = Path(os.environ.get("LLAMA_CPP", CACHE / "llama-cpp-python"))
ADAPTER, TOKENS, TEXT_TOKENS = "a0", 32, 384


def open_llama(files: Files):
    base, adapter, rounded = (files.work / f"{name}.gguf" for name in ("base", ADAPTER, "base-q8"))
    if not rounded.exists():
        to_gguf.write_adapter(files.model, files.adapters[ADAPTER], adapter)
        if not base.exists():
            to_gguf.write_base(files.model, base)
        command, variables = (
            [LLAMA / "bin/llama-quantize", base, rounded, "Q8_0"],
            {"LD_LIBRARY_PATH": str(LLAMA / "lib")},
        )
        subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    sys.path.append(str(LLAMA))
    from llama_cpp import Llama

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), usable_cores())
    return Llama(str(rounded), lora_path=str(adapter), logits_all=True, verbose=False, **threads)


def our_token_seconds(engine: Engine, prompt: list[int], pair: int) -> float:
    done = engine.generate(prompt, adapter=ADAPTER, max_tokens=TOKENS + 1, ignore_eos=True)
    return (done.total_seconds - done.first_token_seconds) / TOKENS


def llama_token_seconds(llama, prompt: list[int], pair: int) -> float:
    """Without sampling or text, which ours includes."""
    llama.reset()
    llama.eval(prompt)
    return sum(seconds(llama.eval, [prompt[-1]]) for _ in range(TOKENS)) / TOKENS


def our_logprobs(engine: Engine, text: list[int], width: int) -> torch.Tensor:
    scored = engine.generate(text, adapter=ADAPTER, max_tokens=0, prompt_logprobs=True, top_logprobs=width)
    return torch.tensor([[row[token] for token in range(width)] for row in scored.prompt_top_logprobs[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a hub id")
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    files = prepare(arguments.model)
    opened = partial(Engine, files.model, adapters={ADAPTER: files.adapters[ADAPTER]}, speculative="off")
    llama = open_llama(files)
    with opened() as plain, opened(quantize="int8") as rounded:
        text = plain.tokenizer.encode("\n\n".join(EDITS))[:TEXT_TOKENS]
        ours = partial(our_token_seconds, rounded, text[:8])
        for label, other in (
            ("bfloat16", partial(our_token_seconds, plain)),
            ("Q8_0", partial(llama_token_seconds, llama)),
        ):
            times = interleaved(partial(other, text[:8]), ours, arguments.pairs)
            report(f"a token, {label}", times[0], "s")
            report(f"a token, {label} over int8", ratios(*times), "x")
        logprobs = {}
        for label, engine in (("bfloat16", plain), ("int8", rounded)):
            print(f"{label}: {engine.stats()['weight_bytes'] / MEBIBYTE:.0f} MiB of weights")
            logprobs[label] = our_logprobs(engine, text, files.config["vocab_size"])
    llama.reset()
    llama.eval(text)
    logprobs["Q8_0"] = torch.tensor(llama.scores[: len(text) - 1]).log_softmax(-1)
    base = AutoModelForCausalLM.from_pretrained(files.model, dtype=torch.float32)
    with torch.no_grad():
        right = (
            PeftModel.from_pretrained(base, files.adapters[ADAPTER])(torch.tensor([text]))
            .logits[0, :-1]
            .log_softmax(-1)
        )
    for label, got in logprobs.items():
        print(f"KL divergence, {label}: {(right.exp() * (right - got)).sum(-1).mean():.2e} over {len(right)} positions")


if __name__ == "__main__":
    main()
