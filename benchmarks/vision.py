"""SmolVLM with an adapter in bfloat16, against transformers with PEFT: a new tiled photo, and a second question."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness.measuring import interleaved, ratios, report, seconds, token_seconds
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from lorakit import Engine
from lorakit.base.options import DEFAULT_MODEL

MODEL, ADAPTER = "HuggingFaceTB/SmolVLM-256M-Instruct", Path(__file__).parents[1] / "adapters" / "shapes"
QUESTIONS = "What is in this picture?", "Which colours does it have?"


def photo(seed: int) -> Image.Image:
    """Of a phone's shape, which makes 13 tiles. What it shows makes no difference to the time."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)).resize((2048, 1536))


def time_decoding(engine: Engine, prompt: object, pair: int, **settings: object) -> float:
    return token_seconds(engine.chat(prompt, max_tokens=65, ignore_eos=True, **settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--peer-dtype", default="bfloat16", choices=["bfloat16", "float32"])
    arguments = parser.parse_args()
    processor = AutoProcessor.from_pretrained(MODEL, backend="pil")
    base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=getattr(torch, arguments.peer_dtype))
    tuned = PeftModel.from_pretrained(base, ADAPTER, autocast_adapter_dtype=False).eval()
    engine = Engine(MODEL, adapters={"it": ADAPTER}, dtype="bfloat16", speculative="off")

    def theirs(question: str, pair: int) -> float:
        image, started = photo(pair), time.perf_counter()
        inputs = processor(text=engine.render(question, images=image), images=[image], return_tensors="pt")
        tuned.generate(**inputs, max_new_tokens=1, do_sample=False)
        return time.perf_counter() - started

    def ours(question: str, pair: int) -> float:
        return seconds(partial(engine.chat, question, images=photo(pair), adapter="it", max_tokens=1))

    for label, question in zip(("new photo", "second question"), QUESTIONS, strict=True):
        times = interleaved(partial(theirs, question), partial(ours, question), arguments.pairs)
        report(f"{label}, transformers", times[0], "s")
        report(f"{label}, lorakit", times[1], "s")
        report(f"{label}, theirs over ours", ratios(*times), "x")

    tokens = engine.chat(QUESTIONS[0], images=photo(0), max_tokens=1).prompt_tokens
    with Engine(DEFAULT_MODEL, dtype="bfloat16", speculative="off") as text:
        with_image = partial(time_decoding, engine, QUESTIONS[0], images=photo(0))
        times = interleaved(with_image, partial(time_decoding, text, " word" * (tokens - 30)), 10)
    report(f"a token after {tokens}, over the text model's", ratios(*times), "x")


if __name__ == "__main__":
    main()
