"""The tiny models that are soaked, with their adapters."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import tiny
import tiny_experts
import tiny_recurrent
import tiny_tasks
import tiny_vision


@dataclass(frozen=True)
class Subject:
    model: Path
    adapters: dict  # that generate. The swapped ones are made from these
    task_adapters: dict = field(default_factory=dict)


def with_experts(folder):
    """It has a sliding window too."""
    model = tiny.make_model(folder / "model", "mixtral", **tiny_experts.CONFIGS["mixtral"] | {"head_dim": 16})
    attention = {"target_modules": ["q_proj", "v_proj"]}
    return _with_adapters(model, folder, attention, attention | {"target_parameters": tiny_vision.STACKS})


def with_state(folder):
    model = tiny_recurrent.make_model(folder / "model", "qwen3_5")
    return _with_adapters(model, folder, {}, {"target_modules": tiny_recurrent.PROJECTIONS})


def with_images(folder, context):
    model = tiny_vision.Model(folder / "model", "idefics3")
    path = model.folder / "config.json"
    tiny.edit_json(path, text_config=json.loads(path.read_text())["text_config"] | {"max_position_embeddings": context})
    return Subject(model.folder, {"plain": model.make_adapter(folder / "plain", 1, target_modules="all-linear")})


def _with_adapters(model, folder, plain, special):
    adapters = {
        "plain": tiny.make_adapter(model, folder / "plain", seed=1, **plain),
        "special": tiny.make_adapter(model, folder / "special", seed=2, **special),
    }
    task_adapters = {
        "mood": tiny_tasks.make_classifier(model, folder / "mood", **plain),
        "search": tiny_tasks.make_embedder(model, folder / "search", **plain),
    }
    return Subject(model, adapters, task_adapters)
