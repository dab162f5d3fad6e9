"""Which tensors a merged model has, in which shards, and what that changes in its config."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lorakit.backends.protocol import Update
from lorakit.export.added_biases import switch_on_biases
from lorakit.export.base_model import BaseModel
from lorakit.export.merged_experts import MergedStack
from lorakit.export.merged_module import MergedModule, Rounding
from lorakit.export.shards import PlannedTensor
from lorakit.export.task_heads import TaskHead
from lorakit.lora.base import Modules
from lorakit.lora.keys import CLASSIFIER_HEAD
from lorakit.lora.updates import AdapterContent


class MergePlan:
    """What will be written. No matrix is computed until then."""

    def __init__(
        self,
        model: BaseModel,
        modules: Modules,
        content: AdapterContent,
        head: TaskHead | None,
        dtype: torch.dtype | None,
    ) -> None:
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
            if modules.layer_embedding:
                self.config_changes["vocab_size_per_layer_input"] = content.vocabulary_size
        if head:
            del merged[modules.head]
            self._replace_head(head, modules)
        changed = {name for name, module in merged.items() if module.changes_weight}
        if head is None and modules.tied and changed & {modules.embedding, modules.head}:
            changed = self._settle_tie(changed, merged, modules)
        for name in sorted(changed):
            self._plan_weight(name, merged[name])
        self._plan_biases(merged)
        for stacks in modules.stacks.values():
            for stack in stacks.values():
                if not content.updates.keys().isdisjoint(stack.sites):
                    self._plan_stack(MergedStack(stack, content.updates))

    def shards(self) -> list[list[PlannedTensor]]:
        """Divided as the base's are."""
        shards = []
        for stored in self._model.shards:
            shards.append([tensor for name, tensor in self.tensors.items() if self._beside.get(name, name) in stored])
        return [shard for shard in shards if shard]

    def _replace_head(self, head: TaskHead, modules: Modules) -> None:
        former = (f"{modules.head}.", f"{CLASSIFIER_HEAD}.")
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(former)}
        self.config_changes |= head.config_changes
        for name, values in head.tensors.items():
            self._add(name, beside=f"{modules.embedding}.weight")
            self._plan_values(name, values)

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
        # A router's vector is a target under its own name.
        name = module_name if module_name in self.tensors else f"{module_name}.weight"
        self._model.stored(name)  # which refuses one that is missing
        planned = self.tensors[name]
        parts = partial(module.weight_parts, self.rounding, planned.dtype)
        self.tensors[name] = replace(planned, shape=module.weight_shape, parts=parts)

    def _plan_stack(self, merged: MergedStack) -> None:
        stack = merged.stack
        if stack.has_bias:
            bias = f"{stack.name}_bias"
            self._plan_values(bias, merged.bias(self._model.stored(bias).read()))
        if stack.name in self.tensors:
            planned = self.tensors[stack.name]
            transposed = stack.transposed or self._model.is_flipped(stack.name)
            self.tensors[stack.name] = replace(
                planned, parts=partial(merged.stacked_parts, transposed, self.rounding, planned.dtype)
            )
            return
        for expert, targets in enumerate(stack.experts):
            for module, target in targets.items():
                name = self._model.expert_weight(module, target)
                parts = partial(merged.module_parts, expert, module, self.rounding, self.tensors[name].dtype)
                self.tensors[name] = replace(self.tensors[name], parts=parts)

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
            self._plan_values(name, bias)

    def _plan_values(self, name: str, values: torch.Tensor) -> None:
        self.tensors[name] = replace(self.tensors[name], shape=tuple(values.shape), parts=partial(iter, [values]))

    def _add(self, name: str, beside: str) -> None:
        """As a copy of its neighbour, until it is planned."""
        neighbour = self.tensors[beside]
        is_bias = name.endswith(".bias")
        key = f"{neighbour.key.removesuffix('.weight')}.bias" if is_bias else name
        self.tensors[name] = replace(neighbour, key=key)
        self._beside[name] = self._beside.get(beside, beside)


def _merged_modules(modules: Modules, content: AdapterContent) -> dict[str, MergedModule]:
    """Those that the adapter touches, but for experts, and the tables, which it may resize."""
    table_rows = modules.table_rows(content.vocabulary_size)
    merged = {}
    for name, target in modules.targets.items():
        if not target.stack and (target.site in content.updates or name in table_rows):
            update = content.updates.get(target.site, Update())
            merged[name] = MergedModule(target, update, table_rows.get(name, target.rows))
    return merged
