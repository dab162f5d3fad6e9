"""Loading a live adapter against loading it from disk, and a GRPO rollout against `model.generate`."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

import torch
from datasets import Dataset
from harness.measuring import interleaved, ratios, report
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from lorakit import Engine
from lorakit.base.options import DEFAULT_MODEL
from lorakit.training import rollout_func

QUESTIONS = [
    "A train leaves at 9:15 and arrives at 11:40. How long does the journey take? Explain each step.",
    "Write a short poem about a lighthouse in winter.",
    "What is the difference between a list and a tuple in Python? Give an example of each.",
    "Summarise the causes of the French Revolution for a child of ten.",
]
SYSTEM = "You are a careful assistant. Think the question through, and then give a clear answer in plain words."


def make_trainer(options: argparse.Namespace, folder: str) -> GRPOTrainer:
    chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in QUESTIONS]
    config = GRPOConfig(
        folder,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to=[],
        num_generations=options.generations,
        per_device_train_batch_size=options.generations,
        max_completion_length=options.tokens,
        generation_kwargs={"min_new_tokens": options.tokens},  # so that both sides do the same work
    )
    return GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=options.trainer_dtype),
        lambda completions, **columns: [0.0] * len(completions),
        config,
        Dataset.from_dict({"prompt": chats}),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


@torch.no_grad()
def move_weights(trainer: GRPOTrainer) -> None:
    """As a step of training would, so that nothing of the last load or rollout can be used again."""
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.add_(1e-3 * torch.randn_like(parameter))


class Timer:
    def __init__(self, trainer: GRPOTrainer, clock: Callable[[], float]) -> None:
        self._trainer = trainer
        self._clock = clock

    def after_a_step(self, action: Callable[[], object], folder: str | None = None) -> Callable[[int], float]:
        """With a `folder`, the new weights are saved there first, which is not timed."""

        def measure(pair: int) -> float:
            move_weights(self._trainer)
            if folder:
                self._trainer.model.save_pretrained(folder, save_embedding_layers=False)
            started = self._clock()
            action()
            return self._clock() - started

        return measure


def compare_loads(engine: Engine, trainer: GRPOTrainer, timer: Timer, folder: str, pairs: int) -> None:
    first = timer.after_a_step(partial(engine.load_adapter, "policy", trainer.model))(0)
    report("first load of a live model", [first], "s")
    for label, source in (("model", trainer.model), ("trainer, with its tokenizer", trainer)):
        if source is trainer:
            trainer.processing_class.save_pretrained(folder)
        live, disk = interleaved(
            timer.after_a_step(partial(engine.load_adapter, "policy", source)),
            timer.after_a_step(partial(engine.load_adapter, "policy", folder), folder),
            pairs,
        )
        report(f"live {label}", live, "s")
        report("  the same from disk", disk, "s")
        report("  live / disk (target: at most 2)", ratios(live, disk), "x")


def compare_rollouts(engine: Engine, trainer: GRPOTrainer, timer: Timer, options: argparse.Namespace) -> None:
    chats = list(trainer.train_dataset["prompt"])[: options.prompts]
    prompts = [chat for chat in chats for _ in range(options.generations)]
    rollout = rollout_func(engine)
    tokenizer = trainer.processing_class
    trainer.generation_config.use_cache = True

    def with_lorakit() -> None:
        assert {len(tokens) for tokens in rollout(prompts, trainer)["completion_ids"]} == {options.tokens}

    def with_transformers() -> None:
        inputs = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(trainer.model.device)
        tokens = trainer.model.eval().generate(**inputs, generation_config=trainer.generation_config)
        assert tokens.shape[1] - inputs["input_ids"].shape[1] == options.tokens

    ours, theirs = interleaved(timer.after_a_step(with_lorakit), timer.after_a_step(with_transformers), options.pairs)
    report(f"rollout of {len(prompts)} x {options.tokens} tokens, with the load", ours, "s")
    report(f"  model.generate in {options.trainer_dtype}", theirs, "s")
    report("  generate / rollout (target: at least 4)", ratios(theirs, ours), "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=int, default=len(QUESTIONS), choices=range(1, len(QUESTIONS) + 1))
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--trainer-dtype", default="float32", help="Without BF16 instructions, float32 is the faster.")
    parser.add_argument("--cpu-time", action="store_true", help="Count processor seconds, for a busy machine.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Engine(options.model) as engine:
        trainer = make_trainer(options, folder)
        timer = Timer(trainer, time.process_time if options.cpu_time else time.perf_counter)
        compare_loads(engine, trainer, timer, folder, 3 * options.pairs)
        compare_rollouts(engine, trainer, timer, options)


if __name__ == "__main__":
    main()
