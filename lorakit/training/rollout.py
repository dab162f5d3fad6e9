"""Generations for TRL's GRPO trainer, from an engine."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from lorakit.api import Engine
from lorakit.base.checks import Checker
from lorakit.base.dataset_fields import without_nulls
from lorakit.base.errors import GenerationError, RequestError
from lorakit.base.settings import Request, Sampling
from lorakit.results import Completion
from lorakit.training.trainer_settings import sampling_of

RolloutFunc: TypeAlias = Callable[[list[Any], Any], dict[str, list[Any]]]

_check = Checker(RequestError)


def rollout_func(engine: Engine, name: str = "policy", **settings: Any) -> RolloutFunc:
    """A function to give `GRPOTrainer` as its `rollout_func`.

    Each rollout loads the trainer's present weights as the adapter `name`, and samples as the trainer's config says.
    `settings`, such as `stop` or `json_schema`, override that config.
    """
    if not isinstance(engine, Engine):
        raise _check.refuse("engine", "a lorakit.Engine, as in rollout_func=rollout_func(engine)", engine)
    _check.text("An adapter's name", name)
    Sampling.parse(settings)  # now, and not after the trainer has started
    settings = without_nulls(settings)
    calls = count()

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        if getattr(trainer, "tools", None):
            raise RequestError("rollout_func gives one turn, so it cannot be used with tools or an environment.")
        sampling = sampling_of(trainer) | settings
        seeds = _seeds(len(prompts), sampling.pop("seed"), trainer, next(calls))
        engine.load_adapter(name, trainer)
        sampling |= {"adapter": name, "logprobs": True, "logprobs_mode": "processed_logprobs"}
        completions = _complete(engine, prompts, seeds, trainer, sampling)
        for completion in completions:
            if completion.finish_reason in ("error", "cancelled"):
                raise GenerationError(f"A rollout failed: {completion.error or 'it was cancelled.'}")
        return {
            "prompt_ids": [each.prompt_token_ids for each in completions],
            "completion_ids": [each.token_ids for each in completions],
            "logprobs": [each.logprobs for each in completions],
        }

    return rollout


def _seeds(prompts: int, seed: int, trainer: Any, call: int) -> list[int]:
    """A group comes as one prompt repeated, and may be spread over ranks. A resumed run starts its calls again."""
    entropy = [seed % 2**64, trainer.args.process_index, trainer.state.global_step, call]
    seeds: list[int] = np.random.SeedSequence(entropy).generate_state(prompts, np.uint64).tolist()
    return seeds


def _complete(
    engine: Engine, prompts: list[Any], seeds: list[int], trainer: Any, sampling: dict[str, Any]
) -> list[Completion]:
    if any(map(_has_images, prompts)):
        # Only a chat can carry pixels. The engine renders it with the trainer's template.
        chats = [Request(prompt, seed=seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        return list(engine.chat(chats, chat_template_kwargs=trainer.chat_template_kwargs, **sampling))
    token_lists = _tokenize(prompts, trainer)
    requests = [Request(tokens, seed=seed) for tokens, seed in zip(token_lists, seeds, strict=True)]
    return list(engine.generate(requests, **sampling))


def _tokenize(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """With the trainer's own tokenizer, so that a prompt has the very tokens that it would have without lorakit."""
    processor = trainer.processing_class
    if isinstance(prompts[0], str):
        # Prompts that were rendered with the chat template have their first token already.
        first_token = getattr(processor, "tokenizer", processor).bos_token
        are_rendered = bool(first_token) and prompts[0].startswith(first_token)
        encoded = processor(text=prompts, return_tensors=None, padding=False, add_special_tokens=not are_rendered)
    else:
        if hasattr(processor, "image_processor"):
            prompts = [list(map(_in_parts, messages)) for messages in prompts]
        encoded = processor.apply_chat_template(
            prompts,
            chat_template=trainer.chat_template,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors=None,
            processor_kwargs={"padding": False},
            **trainer.chat_template_kwargs,
        )
    token_lists: list[list[int]] = encoded["input_ids"]
    return token_lists


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A vision model's template reads only lists of parts."""
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _has_images(prompt: Any) -> bool:
    if isinstance(prompt, str):
        return False
    contents = [message["content"] for message in prompt if isinstance(message.get("content"), list)]
    return any(part["type"] == "image" for content in contents for part in content)
