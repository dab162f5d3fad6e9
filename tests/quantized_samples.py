"""Tiny checkpoints that the real libraries wrote, with what those gave under PEFT."""

import json
import shutil
from pathlib import Path

import tiny

SAMPLES = Path(__file__).parent / "quantized/samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
TOKENS = EXPECTED.pop("tokens")
# "full" is not quantised. Its scores are bitsandbytes', when that quantises it as it loads.
FORMATS = [name for name in EXPECTED if name != "full"]
ADAPTERS = {path.name: path for path in sorted((SAMPLES / "adapters").iterdir())}


def copy_of(name, folder):
    shutil.copytree(SAMPLES / name, folder / name)
    tiny.make_tokenizer().save_pretrained(folder / name)
    return folder / name


def distance(engine, name, adapter=None):
    found = engine.generate(TOKENS, adapter=adapter, max_tokens=0, prompt_logprobs=True).prompt_logprobs[1:]
    return max(abs(ours - theirs) for ours, theirs in zip(found, EXPECTED[name][adapter or "base"], strict=True))
