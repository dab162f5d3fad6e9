"""Writes a base with an adapter merged into it, as a whole model that transformers loads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

import torch

from lorakit.base.errors import AdapterError
from lorakit.base.outputs import new_folder
from lorakit.export import model_files
from lorakit.export.base_model import BaseModel
from lorakit.export.merge_plan import MergePlan
from lorakit.export.shards import write_shards
from lorakit.export.task_heads import task_head
from lorakit.lora.fit import fit_to_base
from lorakit.lora.source import AdapterSource, errors_about
from lorakit.lora.tasks.reading import read_capabilities
from lorakit.lora.updates import build_content

# Takes the number of tensors, and gives a function that counts one more as written.
Progress: TypeAlias = Callable[[int], AbstractContextManager[Callable[[], None]]]


def merge(
    source: AdapterSource,
    output: Path,
    progress: Progress,
    model: str | None = None,
    dtype: str | None = None,
    allow_unknown_fields: bool = False,
) -> float:
    """Gives the size of the rounding errors, as a share of the adapter's change. `dtype` is by default the base's."""
    config = source.config(allow_unknown_fields)
    if config.invocation:
        raise AdapterError("Activated LoRA cannot be merged: it acts on only a part of each prompt. Serve it as it is.")
    with new_folder(output) as folder:
        base_model = BaseModel(config, model)
        if config.task:  # before a long download, unless only the weights can tell what it is for
            with errors_about(source.weights_path):
                fit_to_base(source.shapes(), config, base_model.outline())
        base = base_model.with_weights()
        tensors = source.tensors(base.tied_head)
        with errors_about(source.weights_path):
            content = build_content(tensors, config, base)
        base_model.warn_if_wrong()

        files = source.repository
        chat_tokenizer = base_model.chat_tokenizer_with(files, content.vocabulary_size)
        capabilities = read_capabilities(source, content, base.capabilities, chat_tokenizer.tokenizer, files)
        model_files.write_tokenizer(folder, base_model, files, chat_tokenizer)
        if "generate" in capabilities.tasks:
            model_files.write_generation_config(folder, base_model, files, chat_tokenizer.end_tokens)
        if "embed" in capabilities.tasks:
            model_files.write_pooling(folder, base_model, files)
        source.require_unchanged()

        head = task_head(base_model, capabilities)
        plan = MergePlan(base_model, base.modules, content, head, getattr(torch, dtype) if dtype else None)
        del tensors, content  # which may hold whole tables, of which the plan needs only the changed rows
        model_files.write_config(folder, base_model, plan.config_changes, dtype)
        with progress(len(plan.tensors)) as advance:
            write_shards(folder, plan.shards(), advance)
    return plan.rounding.share
