"""Writes `samples/`: a tiny model in each format, with its own library's log-probabilities under PEFT.

Run it in the environment of `make test-quantizers`, with tests/ on PYTHONPATH.
"""

import json
import shutil
import tempfile
from pathlib import Path

import quantizers
import tiny
import torch
from peft import PeftModel

SAMPLES = Path(__file__).with_name("samples")
# A row of 96 is no multiple of a block of 64, so bitsandbytes' blocks run on into the next.
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 16}
ADAPTERS = {
    "lora": {},
    "dora": {"use_dora": True},
    "saved": {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["model.norm"]},
}
TOKENS = tiny.tokens(12)
KEPT = ("config.json", "model.safetensors", "adapter_config.json", "adapter_model.safetensors")


def scores(model):
    logprobs = tiny.oracle_logprobs(model.eval(), TOKENS)[:-1]
    return [round(float(row[token]), 6) for row, token in zip(logprobs, TOKENS[1:], strict=True)]


def keep(folder, name):
    (SAMPLES / name).mkdir(parents=True)
    for path in folder.iterdir():
        if path.name in KEPT:
            shutil.copy(path, SAMPLES / name)


def main(scratch):
    shutil.rmtree(SAMPLES, ignore_errors=True)
    options = {"attention_bias": True, "tie_word_embeddings": True}
    full = tiny.make_model(scratch / "full", dtype=torch.bfloat16, **SHAPE, **options)
    keep(full, "full")
    for name, config in ADAPTERS.items():
        adapter = tiny.make_adapter(full, scratch / name, **config)
        tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
        keep(adapter, f"adapters/{name}")

    expected = {}
    for name, library in quantizers.FORMATS.items():
        folder = scratch / name
        library.write(full, folder)
        keep(folder, name)
        expected[name] = {"base": scores(library.oracle(folder))}
        for adapter in ADAPTERS:
            expected[name][adapter] = scores(PeftModel.from_pretrained(library.oracle(folder), scratch / adapter))

    def on_the_fly():
        return quantizers.Bitsandbytes().open(full, **quantizers.EAGER)

    expected["full"] = {"base": scores(on_the_fly())}
    for adapter in ADAPTERS:
        expected["full"][adapter] = scores(PeftModel.from_pretrained(on_the_fly(), scratch / adapter))
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in {"tokens": TOKENS, **expected}.items()]
    (SAMPLES / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
