"""The int8 base against bfloat16 and llama.cpp's Q8_0, all with one adapter: the time for a token, and the error.

The error is the mean KL divergence from float32 PEFT on real text. Needs the gguf and diskcache packages.
"""

import argparse
import sys
from functools import partial

import torch
from harness import llama
from harness.files import Files, prepare
from harness.measuring import MEBIBYTE, interleaved, ratios, report, seconds, token_seconds
from harness.speculation_prompts import EDITS
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lorakit import Engine
from lorakit.base.machine import usable_cores

ADAPTER, TOKENS, TEXT_TOKENS = "a0", 32, 384


def open_llama(files: Files):
    sys.path.append(str(llama.PACKAGE))
    from llama_cpp import Llama

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), usable_cores())
    return Llama(
        str(llama.converted_base(files, "Q8_0")),
        lora_path=str(llama.adapter(files, ADAPTER)),
        logits_all=True,
        verbose=False,
        **threads,
    )


def our_token_seconds(engine: Engine, prompt: list[int], pair: int) -> float:
    return token_seconds(engine.generate(prompt, adapter=ADAPTER, max_tokens=TOKENS + 1, ignore_eos=True))


def llama_token_seconds(peer, prompt: list[int], pair: int) -> float:
    """Without sampling or text, which ours includes."""
    peer.reset()
    peer.eval(prompt)
    return sum(seconds(peer.eval, [prompt[-1]]) for _ in range(TOKENS)) / TOKENS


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
    peer = open_llama(files)
    with opened() as plain, opened(quantize="int8") as rounded:
        text = plain.tokenizer.encode("\n\n".join(EDITS))[:TEXT_TOKENS]
        ours = partial(our_token_seconds, rounded, text[:8])
        for label, other in (
            ("bfloat16", partial(our_token_seconds, plain)),
            ("Q8_0", partial(llama_token_seconds, peer)),
        ):
            times = interleaved(partial(other, text[:8]), ours, arguments.pairs)
            report(f"a token, {label}", times[0], "s")
            report(f"a token, {label} over int8", ratios(*times), "x")
        logprobs = {}
        for label, engine in (("bfloat16", plain), ("int8", rounded)):
            print(f"{label}: {engine.stats()['weight_bytes'] / MEBIBYTE:.0f} MiB of weights")
            logprobs[label] = our_logprobs(engine, text, files.config["vocab_size"])
    peer.reset()
    peer.eval(text)
    logprobs["Q8_0"] = torch.tensor(peer.scores[: len(text) - 1]).log_softmax(-1)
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
