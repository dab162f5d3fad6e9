"""Writes a base with an adapter merged into it, as a whole model that transformers loads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch

from lorakit.backends.protocol import Update
from lorakit.base.errors import AdapterError
from lorakit.base.outputs import new_folder
from lorakit.export.added_biases import switch_on_biases
from lorakit.export.base_model import BaseModel
from lorakit.export.merged_module import MergedModule, Rounding
from lorakit.export.model_files import write_config, write_text_files
from lorakit.export.shards import PlannedTensor, write_shards
from lorakit.lora.base import Modules
from lorakit.lora.fit import fit_to_base
from lorakit.lora.source import AdapterSource, errors_about
from lorakit.lora.updates import AdapterContent, build_content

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
        raise AdapterError(
            "Activated LoRA cannot be merged: it acts on only a part of each prompt. "
            "Serve it as it is, or convert it to GGUF."
        )
    with new_folder(output) as folder:
        base_model = BaseModel(config, model)
        with errors_about(source.weights_path):
            fit_to_base(source.shapes(), config, base_model.outline())  # before a long download
        base = base_model.with_weights()
        tensors = source.tensors(base.tied_head)
        with errors_about(source.weights_path):
            content = build_content(tensors, config, base)
        del tensors  # which may hold whole tables
        base_model.warn_if_wrong()
        write_text_files(folder, base_model, source.repository, content.vocabulary_size)
        source.require_unchanged()

        plan = _Plan(base_model, base.modules, content, getattr(torch, dtype) if dtype else None)
        del content
        write_config(folder, base_model, plan.config_changes, dtype)
        with progress(len(plan.tensors)) as advance:
            write_shards(folder, plan.shards(), advance)
    return plan.rounding.share


class _Plan:
    """What will be written. No matrix is computed until then."""

    def __init__(self, model: BaseModel, modules: Modules, content: AdapterContent, dtype: torch.dtype | None) -> None:
        self.config_changes: dict[str, Any] = {}
        self.rounding = Rounding()
        self.tensors: dict[str, PlannedTensor] = {}  # by the name of the parameter
        self._model = model
        self._beside: dict[str, str] = {}  # for a new tensor, the stored one whose shard it joins
        for name, stored in model.tensors.items():
            own_dtype = dtype if dtype and stored.dtype.is_floating_point else stored.dtype
            self.tensors[name] = PlannedTensor(stored.key, own_dtype, stored.shape, stored.parts)

        merged = _merged_modules(modules, content)
        if content.vocabulary_size != modules.vocabulary_size:
            self.config_changes["vocab_size"] = content.vocabulary_size
        changed = {name for name, module in merged.items() if module.changes_weight}
        if modules.tied and changed & {modules.embedding, modules.head}:
            changed = self._settle_tie(changed, merged, modules)
        for name in changed:
            self._plan_weight(name, merged[name])
        self._plan_biases(merged)

    def shards(self) -> list[list[PlannedTensor]]:
        """Divided as the base's are."""
        shards = []
        for stored in self._model.shards:
            new = sorted(name for name, neighbour in self._beside.items() if neighbour in stored)
            shards.append([self.tensors[name] for name in (*stored, *new)])
        return shards

    def _settle_tie(self, changed: set[str], merged: dict[str, MergedModule], modules: Modules) -> set[str]:
        """One tensor serves both tables only if the adapter leaves them equal. Gives the weights to write."""
        tables = [merged[name].weight_parts(Rounding(), torch.float32) for name in (modules.embedding, modules.head)]
        stay_equal = all(map(torch.equal, *tables))
        head = f"{modules.head}.weight"
        if stay_equal and head not in self.tensors:
            return changed - {modules.head}
        if not stay_equal:
            self.config_changes["tie_word_embeddings"] = False
        if head not in self.tensors:
            self._add(head, beside=f"{modules.embedding}.weight")
        return changed | {modules.embedding, modules.head}

    def _plan_weight(self, module_name: str, module: MergedModule) -> None:
        name = f"{module_name}.weight"
        self._model.stored(name)  # which refuses one that is missing
        planned = self.tensors[name]
        parts = partial(module.weight_parts, self.rounding, planned.dtype)
        self.tensors[name] = replace(planned, shape=module.weight_shape, parts=parts)

    def _plan_biases(self, merged: dict[str, MergedModule]) -> None:
        biases = {}
        for name, module in merged.items():
            if (bias := module.bias()) is not None:
                biases[f"{name}.bias"] = bias
        flags, sizes = switch_on_biases(self._model, biases.keys() - self.tensors.keys())
        self.config_changes |= dict.fromkeys(flags, True)
        for name, size in sizes.items():
            self._add(name, beside=f"{name.removesuffix('.bias')}.weight")
            biases.setdefault(name, torch.zeros(size))
        for name, bias in biases.items():
            self.tensors[name] = replace(self.tensors[name], shape=tuple(bias.shape), parts=partial(iter, [bias]))

    def _add(self, name: str, beside: str) -> None:
        """As a copy of its neighbour, until it is planned."""
        neighbour = self.tensors[beside]
        is_bias = name.endswith(".bias")
        key = f"{neighbour.key.removesuffix('.weight')}.bias" if is_bias else name
        self.tensors[name] = replace(neighbour, key=key)
        self._beside[name] = self._beside.get(beside, beside)


def _merged_modules(modules: Modules, content: AdapterContent) -> dict[str, MergedModule]:
    """Those that the adapter touches, and both tables, which it may resize."""
    table_rows = {
        modules.embedding: content.vocabulary_size + modules.input_only_tokens,
        modules.head: content.vocabulary_size,
    }
    merged = {}
    for name, target in modules.targets.items():
        if target.site in content.updates or name in table_rows:
            update = content.updates.get(target.site, Update())
            merged[name] = MergedModule(target, update, table_rows.get(name, target.rows))
    return merged
