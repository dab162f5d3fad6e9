"""Train the `triage` classifier with PEFT, and score the saved files in lorakit."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from support_messages import LABELS, held_out_messages, training_messages
from train_adapters import BASE_MODEL, add_length_arguments, optimize, save
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lorakit import Engine

STEPS = 60
BATCH_SIZE = 8


def train(steps):
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        BASE_MODEL,
        dtype=torch.float32,
        id2label=dict(enumerate(LABELS)),
        label2id={label: index for index, label in enumerate(LABELS)},
        pad_token_id=tokenizer.pad_token_id,
    )
    # The last hidden states are large, so a random head would start out sure of wrong labels.
    torch.nn.init.zeros_(model.score.weight)
    config = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    tuned = get_peft_model(model, config).train()
    messages = training_messages(steps * BATCH_SIZE)

    def loss_at(step):
        batch = messages[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        inputs = tokenizer([text for text, _ in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([LABELS.index(label) for _, label in batch])
        return tuned(**inputs, labels=labels, use_cache=False).loss

    optimize(tuned, loss_at, steps, learning_rate=2e-3)
    return tuned


def score(folder, count):
    messages = held_out_messages()[:count]
    with Engine(BASE_MODEL, adapters={"triage": folder}) as engine:
        results = engine.classify([text for text, _ in messages], adapter="triage")
    pairs = zip(messages, results, strict=True)
    misses = [(text, result.label) for (text, label), result in pairs if result.label != label]
    print(f"triage: {len(messages) - len(misses)}/{len(messages)} right")
    for text, label in misses[:3]:
        print(f"  missed {text!r}: {label}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("adapters/triage"))
    add_length_arguments(parser)
    arguments = parser.parse_args()
    if not arguments.score_only:
        tuned = train(arguments.steps or STEPS)
        save(tuned, arguments.output)
        tuned.config.save_pretrained(arguments.output)  # the labels, which PEFT does not save
    score(arguments.output, arguments.items)


if __name__ == "__main__":
    main()
