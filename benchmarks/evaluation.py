"""`engine.evaluate` against a batched loop over transformers with PEFT, and its memory at ten times the rows.

Both give each checkpoint's loss, exact match and drift from the base, in float32, and the figures are compared.
The loop is a careful one: it tokenises once, sorts rows by length, takes logits only for the answers, and never
generates. Each side's time includes loading the checkpoints.
A quick form: `--rows 16 --checkpoints 2`.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from harness.measuring import MEBIBYTE
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from lorakit import Engine
from lorakit.base.options import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples"))
from adapter_tasks import TASKS, Sampler  # noqa: E402

SYSTEM = (
    "You turn a question about a shop into one SQLite query. The tables are customers(name, city, age), "
    "products(name, category, price, stock) and orders(status, city, total). Select every column unless the question "
    "asks for a count. Put text in single quotes, write keywords in capitals, and end the query with a semicolon. "
    "Never change any data. Reply with the query alone, with no explanation and no code fence."
)


def make_rows(count, system):
    sampler = Sampler(random.Random(0), held_out=False)
    rows = []
    for _ in range(count):
        item = TASKS["sql"].make_item(sampler)
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": item.question}]
        rows.append({"prompt": prompt, "completion": [{"role": "assistant", "content": item.answer}]})
    return rows


def make_run(folder, count):
    """The bundled adapter, grown to its full strength in so many steps."""
    for step in range(1, count + 1):
        weights = (
            shutil.copytree(ROOT / "adapters" / "sql", folder / f"checkpoint-{step}") / "adapter_model.safetensors"
        )
        tensors = load_file(weights)
        scaled = {key: tensor * step / count if "lora_B" in key else tensor.clone() for key, tensor in tensors.items()}
        save_file(scaled, weights)


def batches_of(tokenizer, rows, size):
    """Padded on the left, so that the answers are the last columns."""
    encoded = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
        encoded.append((tokens, len(tokens) - len(prompt)))
    encoded.sort(key=lambda each: len(each[0]))
    for start in range(0, len(encoded), size):
        tokens, lengths = zip(*encoded[start : start + size], strict=True)
        inputs = tokenizer.pad({"input_ids": list(tokens)}, padding_side="left", return_tensors="pt")
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        yield inputs, torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]


@torch.inference_mode()
def peft_loop(base, tokenizer, run, rows, batch_size):
    first, *others = sorted(run.iterdir())
    model = PeftModel.from_pretrained(base, first, first.name)
    for folder in others:
        model.load_adapter(folder, folder.name)
    model.eval()
    totals = {name: torch.zeros(4) for name in ("base", *model.peft_config)}
    for inputs, is_answer in batches_of(tokenizer, rows, batch_size):
        width = is_answer.shape[1]
        targets = inputs["input_ids"][:, -width:]
        # A greedy answer stops at the end token, before the line break that the template adds.
        is_written = is_answer & (torch.arange(width) < width - 1)
        arguments = {**inputs, "logits_to_keep": width + 1, "use_cache": False}
        with model.disable_adapter():
            reference = model(**arguments).logits[:, :-1].log_softmax(-1)
        for name, total in totals.items():
            logprobs = reference
            if name != "base":
                model.set_adapter(name, inference_mode=True)
                logprobs = model(**arguments).logits[:, :-1].log_softmax(-1)
            loss = -logprobs.gather(2, targets[..., None])[..., 0][is_answer].sum()
            drift = (reference.exp() * (reference - logprobs)).sum(-1)[is_answer].sum()
            exact = ((logprobs.argmax(-1) == targets) | ~is_written).all(1).sum()
            total += torch.stack([loss, drift, exact, is_answer.sum()])
    figures = {}
    for name, total in totals.items():
        loss, drift, exact, tokens = total.tolist()
        figures[name] = {"loss": loss / tokens, "drift": drift / tokens, "exact": exact / len(rows)}
    return figures


def timed(label, action, *arguments):
    started = time.perf_counter()
    cpu_started = time.process_time()
    result = action(*arguments)
    seconds = time.perf_counter() - started
    print(f"{label:10} {seconds:8.1f} s ({time.process_time() - cpu_started:.1f} s of CPU)", flush=True)
    return result, seconds


def race(engine, run, rows, batch_size):
    report, ours = timed("lorakit", engine.evaluate, rows, run)
    base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    expected, theirs = timed("PEFT", peft_loop, base, tokenizer, run, rows, batch_size)
    print(f"lorakit is {theirs / ours:.1f} times as fast")
    for figure in ("loss", "drift", "exact"):
        gap = max(abs(line[figure] - expected[line["name"]][figure]) for line in report.summary())
        print(f"Largest difference in {figure}: {gap:.1e}")


def memory(engine, run, rows, system):
    process = psutil.Process()
    for count in (rows, 10 * rows):
        sizes = [0]

        def note(event, sizes=sizes):
            sizes[0] = max(sizes[0], process.memory_info().rss)

        with engine.on("prefill", note):
            engine.evaluate(make_rows(count, system), run)
        print(f"{count:6} rows: at most {sizes[0] / MEBIBYTE:,.0f} MiB resident", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--checkpoints", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=16, help="of the loop")
    parser.add_argument("--system", default=SYSTEM)
    parser.add_argument("--memory", action="store_true", help="measure memory, at these rows and at ten times as many")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, Engine(DEFAULT_MODEL, dtype="float32", device="cpu") as engine:
        run = Path(folder)
        make_run(run, arguments.checkpoints)
        if arguments.memory:
            memory(engine, run, arguments.rows, arguments.system)
        else:
            race(engine, run, make_rows(arguments.rows, arguments.system), arguments.batch_size)


if __name__ == "__main__":
    main()
