"""Train the example LoRA adapters with PEFT and score the saved files beside the base model."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from adapter_tasks import SEED, TASKS, Item, Task
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
WARMUP_STEPS = 5
MAX_NEW_TOKENS = 48
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Recipe:
    rank: int
    alpha: int
    projections: tuple[str, ...]
    steps: int
    learning_rate: float = 1.5e-3
    rank_stabilized: bool = False


RECIPES = {
    "sql": Recipe(rank=8, alpha=16, projections=ATTENTION + FEED_FORWARD, steps=100),
    "json": Recipe(rank=4, alpha=8, projections=ATTENTION + FEED_FORWARD, steps=60, rank_stabilized=True),
    "terse": Recipe(rank=16, alpha=16, projections=("q_proj", "v_proj"), steps=60, learning_rate=1e-3),
}


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]


@dataclass(frozen=True)
class PackedBatch:
    """Examples laid end to end after one copy of their shared prefix.

    The default system prompt is about half of each example. Packing computes it once and needs no
    padding, and the mask makes the loss equal to that of separate sequences.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    mask: torch.Tensor
    answer_indices: torch.Tensor


def load_base() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32, attn_implementation="sdpa")


def render_prompt(tokenizer: PreTrainedTokenizerBase, item: Item) -> str:
    messages = [{"role": "user", "content": item.question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def encode(tokenizer: PreTrainedTokenizerBase, item: Item) -> Example:
    prompt = tokenizer.encode(render_prompt(tokenizer, item), add_special_tokens=False)
    answer = tokenizer.encode(item.answer, add_special_tokens=False)
    return Example(prompt, [*answer, tokenizer.eos_token_id])


def shared_prefix_length(examples: Sequence[Example]) -> int:
    # Each example keeps its last prompt token, whose logits predict the start of its answer.
    limit = min(len(example.prompt) for example in examples) - 1
    differing = (index for index in range(limit) if len({example.prompt[index] for example in examples}) > 1)
    return next(differing, limit)


def packed_mask(owners: torch.Tensor) -> torch.Tensor:
    """Let each token see the shared prefix (owner 0) and the earlier tokens of its own example."""
    visible = (owners[:, None] == owners[None, :]) | (owners[None, :] == 0)
    return visible.tril()[None, None]


def pack(examples: Sequence[Example]) -> PackedBatch:
    shared = shared_prefix_length(examples)
    tokens = examples[0].prompt[:shared]
    positions = list(range(shared))
    owners = [0] * shared
    answer_indices: list[int] = []
    for owner, example in enumerate(examples, start=1):
        rest = example.prompt[shared:] + example.answer
        tokens += rest
        positions += range(shared, shared + len(rest))
        owners += [owner] * len(rest)
        answer_indices += range(len(tokens) - len(example.answer), len(tokens))
    mask = packed_mask(torch.tensor(owners))
    return PackedBatch(torch.tensor([tokens]), torch.tensor([positions]), mask, torch.tensor(answer_indices))


def answer_loss(model: PeftModel, batch: PackedBatch) -> torch.Tensor:
    output = model(
        input_ids=batch.tokens,
        position_ids=batch.positions,
        attention_mask=batch.mask,
        logits_to_keep=batch.answer_indices - 1,
        use_cache=False,
    )
    return torch.nn.functional.cross_entropy(output.logits[0], batch.tokens[0, batch.answer_indices])


def new_adapter(recipe: Recipe) -> PeftModel:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=recipe.alpha,
        target_modules=list(recipe.projections),
        use_rslora=recipe.rank_stabilized,
    )
    torch.manual_seed(SEED)
    return get_peft_model(load_base(), config)


def train(task: Task, recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> PeftModel:
    model = new_adapter(recipe).train()
    examples = [encode(tokenizer, item) for item in task.training_items()]

    def loss_at(step: int) -> torch.Tensor:
        start = step * BATCH_SIZE % len(examples)
        return answer_loss(model, pack(examples[start : start + BATCH_SIZE]))

    optimize(model, loss_at, recipe.steps, recipe.learning_rate)
    return model


def optimize(model: PeftModel, loss_at: Callable[[int], torch.Tensor], steps: int, learning_rate: float) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, WARMUP_STEPS, steps)
    for step in range(steps):
        loss = loss_at(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if (step + 1) % max(1, steps // 10) == 0:
            print(f"step {step + 1}/{steps}: loss {loss.item():.4f}", flush=True)


def save(model: PeftModel, folder: Path) -> None:
    # PEFT's save_pretrained would add a model card, keep float32 and list target_modules in set order.
    folder.mkdir(parents=True, exist_ok=True)
    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {name: tensor.to(torch.bfloat16) for name, tensor in state.items()}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = model.peft_config["default"].to_dict()
    targets = config["target_modules"]
    config["target_modules"] = targets if isinstance(targets, str) else sorted(targets)
    config["inference_mode"] = True
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def generate_replies(
    model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, items: Sequence[Item]
) -> list[str]:
    prompts = [render_prompt(tokenizer, item) for item in items]
    inputs = tokenizer(prompts, add_special_tokens=False, padding=True, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_NEW_TOKENS)
    return tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def report_score(
    label: str, model: PreTrainedModel | PeftModel, task: Task, tokenizer: PreTrainedTokenizerBase, count: int | None
) -> None:
    items = task.held_out_items()[:count]
    pairs = list(zip(items, generate_replies(model, tokenizer, items), strict=True))
    misses = [(item, reply) for item, reply in pairs if not task.is_right(item, reply)]
    print(f"{label}: {len(items) - len(misses)}/{len(items)} right", flush=True)
    for item, reply in misses[:3]:
        print(f"  missed {item.question!r}: {reply!r}", flush=True)


def score(name: str, folder: Path, tokenizer: PreTrainedTokenizerBase, count: int | None) -> None:
    base = load_base()
    report_score(f"{name}, base", base, TASKS[name], tokenizer, count)
    report_score(f"{name}, adapter", PeftModel.from_pretrained(base, folder), TASKS[name], tokenizer, count)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def add_length_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, help="train for this many steps (default: as the bundled adapter)")
    parser.add_argument("--items", type=positive, help="score on this many held-out items (default: all)")
    parser.add_argument("--score-only", action="store_true", help="score what is saved, without training")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="task", help=f"any of {', '.join(TASKS)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path("adapters"), help="holds one folder per adapter")
    add_length_arguments(parser)
    arguments = parser.parse_args()
    arguments.tasks = arguments.tasks or list(TASKS)
    for name in arguments.tasks:
        if name not in TASKS:
            parser.error(f"unknown task {name!r}; choose from {', '.join(TASKS)}")
        if arguments.score_only and not (arguments.output / name / "adapter_config.json").is_file():
            parser.error(f"no adapter to score in {arguments.output / name}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL, padding_side="left")
    for name in arguments.tasks:
        folder = arguments.output / name
        if not arguments.score_only:
            recipe = replace(RECIPES[name], steps=arguments.steps or RECIPES[name].steps)
            save(train(TASKS[name], recipe, tokenizer), folder)
        score(name, folder, tokenizer, arguments.items)


if __name__ == "__main__":
    main()
