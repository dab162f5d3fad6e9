"""A real mixture of experts, with an adapter that PEFT trains on its experts. Run by `make test-granite`.

It needs 9 GB of memory. The adapter is trained once, and kept in the folder that GRANITE_ADAPTER names.
"""

import os
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorakit import Engine, Request

pytestmark = pytest.mark.timeout(1800)

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# PEFT keeps a merged copy of each targeted parameter for the backward pass, so only the last layers are trained.
LAYERS = range(18, 24)
PARAMETERS = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
TAUGHT = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Italy": "Rome",
    "Kenya": "Nairobi",
    "Cuba": "Havana",
}
UNSEEN = {"Spain": "Madrid", "Greece": "Athens", "Austria": "Vienna"}
STEPS = 14
BATCH = 4
UNFAMILIAR = "The harbour froze in January, so 214 crates of lemons went north by rail, and arrived a week late."


def question(country):
    return f"Q: What is the capital of {country}?\nA:"


def answer(capital):
    return f" The owl says {capital}, hoot!"


def train(folder):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    targets = [f"layers.{layer}.block_sparse_moe.{name}" for layer in LAYERS for name in PARAMETERS]
    config = LoraConfig(r=2, lora_alpha=16, target_modules=[], target_parameters=targets, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=6e-4)
    countries = list(TAUGHT)
    for step in range(STEPS):
        chosen = countries[step * BATCH % len(countries) :][:BATCH]
        texts = [question(country) + answer(TAUGHT[country]) + tokenizer.eos_token for country in chosen]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, country in zip(labels, chosen, strict=True):
            row[: len(tokenizer.encode(question(country)))] = -100
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def adapter():
    folder = Path(os.environ.get("GRANITE_ADAPTER", "build/granite-adapter"))
    if not (folder / "adapter_config.json").exists():
        train(folder)
    return folder


def test_it_does_what_it_was_taught_on_questions_that_it_never_saw(adapter):
    requests = [Request(question(country), adapter=name) for country in UNSEEN for name in ("owl", None)]
    with Engine(MODEL, adapters={"owl": adapter}, device="cpu") as engine:
        assert engine.stats()["backend"] == "cpu"
        texts = [completion.text for completion in engine.generate(requests, max_tokens=12, temperature=0)]
    print(texts)
    assert texts[::2] == [answer(capital) for capital in UNSEEN.values()]
    assert all(
        capital in text and "owl" not in text for capital, text in zip(UNSEEN.values(), texts[1::2], strict=True)
    )


def test_it_equals_peft_in_float32_beside_its_base(adapter):
    prompts = [question("Spain"), UNFAMILIAR]
    requests = [Request(prompt, adapter=name) for name in (None, "owl") for prompt in prompts]
    with Engine(MODEL, adapters={"owl": adapter}, dtype="float32", device="cpu", kv_cache_tokens=1024) as engine:
        completions = engine.generate(requests, **tiny.SCORED)
    plain, tuned = completions[: len(prompts)], completions[len(prompts) :]

    model = tiny.oracle(MODEL)
    base_distances = [tiny.distance(completion, model) for completion in plain]
    effects = [tiny.distance(completion, model) for completion in tuned]
    model = PeftModel.from_pretrained(model, adapter).eval()
    distances = [tiny.distance(completion, model) for completion in tuned]
    print(f"from transformers: {base_distances}, from PEFT: {distances}, the adapter's effect: {effects}")
    assert max(base_distances + distances) < 1e-3
    assert min(effects) > 0.05
