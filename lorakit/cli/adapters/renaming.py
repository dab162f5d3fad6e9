"""Renames an adapter for the class that `verify` opens, since PEFT passes over keys of another class in silence."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import nn

from lorakit.base.files import read_json
from lorakit.export.shards import write_json
from lorakit.lora.base import plain_name
from lorakit.lora.config import CONFIG_FILE, AdapterConfig
from lorakit.lora.keys import PEFT_PREFIX, SavedModule
from lorakit.lora.source import WEIGHTS_FILE

_WHOLE_NAME = ("model.", "language_model.")


@dataclass(frozen=True)
class ClassNames:
    """What one of transformers' models calls its modules."""

    modules: dict[str, nn.Module]
    by_plain_name: dict[str, str]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        modules = dict(model.named_modules())
        return cls(modules, {plain_name(name): name for name in modules})

    def rename(self, name: str) -> str:
        """A module's name or a key, by the innermost module that it names."""
        module = name
        while module:
            plain = plain_name(module)
            if own := module if module in self.modules else self.by_plain_name.get(plain):
                return own + name.removeprefix(module)
            module = module.rpartition(".")[0]
        return name

    def rewrite(self, folder: Path, saved: list[SavedModule], config: AdapterConfig) -> None:
        """`folder` is a scratch copy, with PEFT's plain keys."""
        tensors = load_file(folder / WEIGHTS_FILE)
        renamed = {PEFT_PREFIX + self.rename(key.removeprefix(PEFT_PREFIX)): tensors[key].clone() for key in tensors}
        save_file(renamed, folder / WEIGHTS_FILE, {"format": "pt"})
        write_json(folder / CONFIG_FILE, self._fields(read_json(folder / CONFIG_FILE), saved, config))

    def _fields(self, fields: dict[str, Any], saved: list[SavedModule], config: AdapterConfig) -> dict[str, Any]:
        """A regex was written for the other names, so each module is listed with its own rank and alpha."""
        names = {module.name: self.rename(module.name) for module in saved if module.has_lora}
        plain = {old: new for old, new in names.items() if isinstance(self.modules.get(new), nn.Linear | nn.Embedding)}
        listed = fields["target_modules"] if isinstance(fields.get("target_modules"), list) else []
        # These are for experts, which PEFT finds by their former names.
        others = [target for target in listed if not any(f".{old}".endswith(f".{target}") for old in plain)]
        fields["target_modules"] = [*plain.values(), *others]
        for setting, value_of in (("rank_pattern", config.rank_of), ("alpha_pattern", config.alpha_of)):
            if fields.get(setting):
                fields[setting] = {re.escape(new): value_of(old) for old, new in plain.items()} | fields[setting]
        for setting in ("modules_to_save", "target_parameters"):
            if fields.get(setting):
                fields[setting] = [
                    self.rename(name) if name.startswith(_WHOLE_NAME) else name for name in fields[setting]
                ]
        return fields
