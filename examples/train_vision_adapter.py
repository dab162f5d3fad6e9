"""Train the `shapes` adapter for SmolVLM with PEFT, and score the saved files beside the base model."""

import argparse
import random
from functools import cache
from pathlib import Path

import torch
from drawn_pictures import QUESTION, describe, draw, split
from peft import LoraConfig, get_peft_model
from train_adapters import add_length_arguments, optimize, save
from transformers import AutoModelForImageTextToText, AutoProcessor

from lorakit import Engine, Request

BASE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TARGETS = r".*(connector.*\.proj|text_model.*\.(q|v|o)_proj)"
DRAWINGS = 3  # of each combination
STEPS = 50
BATCH_SIZE = 4


def make_example(model, processor, combination, seed):
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[draw(*combination, seed)], do_image_splitting=False, return_tensors="pt")
    with torch.no_grad():
        patches = model.model.vision_model(inputs.pixel_values[0]).last_hidden_state
    answer = processor.tokenizer.encode(f" {describe(*combination)}<end_of_utterance>", add_special_tokens=False)
    return patches, torch.cat([inputs.input_ids[0], torch.tensor(answer)]), len(answer)


def answer_loss(model, patches, tokens, answer_length):
    rows = model.get_input_embeddings()(tokens[:-1])
    is_image = tokens[:-1] == model.config.image_token_id
    rows = rows.masked_scatter(is_image[:, None], model.model.connector(patches))
    logits = model(inputs_embeds=rows[None], logits_to_keep=answer_length, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, tokens[-answer_length:])


def train(steps):
    model = AutoModelForImageTextToText.from_pretrained(BASE_MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(BASE_MODEL, backend="pil")
    combinations = split()[0] * DRAWINGS
    torch.manual_seed(0)
    tuned = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=TARGETS))
    generator = random.Random(0)

    @cache  # the tower is not trained, so each picture goes through it only once
    def example(seed):
        return make_example(model, processor, combinations[seed], seed)

    def loss_at(step):
        seeds = generator.sample(range(len(combinations)), BATCH_SIZE)
        return sum(answer_loss(model, *example(seed)) for seed in seeds) / BATCH_SIZE

    optimize(tuned, loss_at, steps, learning_rate=2e-3)
    return tuned


def score(folder, count):
    held_out = (split()[1] * DRAWINGS)[:count]
    requests = [Request(QUESTION, images=draw(*each, seed)) for seed, each in enumerate(held_out, start=1000)]
    with Engine(BASE_MODEL, adapters={"shapes": folder}, max_image_tiles=1) as engine:
        for adapter in (None, "shapes"):
            replies = [done.text.strip() for done in engine.chat(requests, adapter=adapter, max_tokens=32)]
            pairs = list(zip(replies, held_out, strict=True))
            exact = sum(reply == describe(*each) for reply, each in pairs)
            named = sum(all(word in reply.lower() for word in each) for reply, each in pairs)
            print(f"{adapter or 'base'}: {exact}/{len(pairs)} exact, {named} name all three. The first: {replies[0]!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("adapters/shapes"))
    add_length_arguments(parser)
    arguments = parser.parse_args()
    if not arguments.score_only:
        save(train(arguments.steps or STEPS), arguments.output)
    score(arguments.output, arguments.items)


if __name__ == "__main__":
    main()
