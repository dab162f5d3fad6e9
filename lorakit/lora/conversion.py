"""Writes any readable adapter as the plain safetensors folder that PEFT would save."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from lorakit.base.errors import AdapterError, Detail, first_line
from lorakit.base.hub import Repository
from lorakit.base.outputs import new_folder
from lorakit.lora.base import BARE_MATRIX, BARE_MATRIX_AS_MODULE, ties_head
from lorakit.lora.config import CONFIG_FILE, AdapterConfig
from lorakit.lora.experts.wrappers import sort_without_base
from lorakit.lora.files import Tensors, shapes_of
from lorakit.lora.keys import PEFT_PREFIX, Role, SavedModule
from lorakit.lora.source import WEIGHTS_FILE, AdapterSource, errors_about, text_files
from lorakit.lora.targeting import without_wrappers
from lorakit.lora.tasks.files import TASK_FILES
from lorakit.lora.updates import checked_bits

_ENDINGS: dict[Role, str] = {
    "down": "lora_A.weight",
    "up": "lora_B.weight",
    "table_down": "lora_embedding_A",
    "table_up": "lora_embedding_B",
    "up_bias": "lora_B.bias",
    "magnitude": "lora_magnitude_vector",
    "tokens": "token_adapter.trainable_tokens_delta",
}
_SETTINGS_WITH_NAMES = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
)


def convert(source: AdapterSource, output: Path, allow_unknown_fields: bool = False, model: str | None = None) -> None:
    with new_folder(output) as folder:
        try:
            _write(source, folder, allow_unknown_fields, model)
        except SafetensorError as error:
            raise AdapterError("Cannot write ", output, ": ", Detail(first_line(error)), ".") from None
        source.require_unchanged()


def _write(source: AdapterSource, folder: Path, allow_unknown_fields: bool, model: str | None) -> None:
    config = source.config(allow_unknown_fields)
    tensors = _read_tensors(source, config, model)
    with errors_about(source.weights_path):
        modules = sort_without_base(shapes_of(tensors), config)
        plain = {}
        for module in modules:
            for role, key in module.keys.items():
                checked_bits(key, tensors[key])
                # Cloned, since a pickle's tensors may share memory, which safetensors refuses.
                plain[_plain_key(module, role)] = tensors[key].clone()
    save_file(plain, folder / WEIGHTS_FILE, {"format": "pt"})

    fields = _plain_fields(source, config, modules)
    (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n")
    for name, path in _other_files(source.repository).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def _other_files(repository: Repository | None) -> dict[str, Path]:
    """Those of its tokenizer, templates and end tokens, and of its labels or pooling."""
    files = text_files(repository)
    for name in TASK_FILES:
        if path := repository and repository.file(name):
            files[name] = path
    return files


def _read_tensors(source: AdapterSource, config: AdapterConfig, model: str | None) -> Tensors:
    tensors = source.tensors()
    adapts_embedding = any(key.endswith(_ENDINGS["table_down"]) for key in tensors)
    if source.from_mlx and adapts_embedding and _has_tied_head(model or config.base_name):
        return source.tensors(tied_head="lm_head")
    return tensors


def _has_tied_head(model: str | None) -> bool:
    from transformers import AutoConfig  # which takes seconds to import

    why = "mlx-lm's LoRA on the embedding also acts on a tied head, so converting it needs the base's config"
    if model is None:
        raise AdapterError(f"{why}. Give the base with --model.")
    try:
        config = Repository(model, AdapterError).open_as(AutoConfig)
    except Exception as error:  # transformers raises many kinds
        raise AdapterError(f"{why} (", Detail(first_line(error)), "). Give the base with --model.") from error
    return ties_head(config)


def _plain_fields(source: AdapterSource, config: AdapterConfig, modules: list[SavedModule]) -> dict[str, Any]:
    fields = dict(source.fields)
    for variant in config.training_extras:
        fields[f"{variant}_config"] = None
    for setting in fields.keys() & _SETTINGS_WITH_NAMES:
        fields[setting] = json.loads(without_wrappers(json.dumps(fields[setting])))
    adapted = [module for module in modules if module.has_lora]
    names_targets = fields.get("target_modules") or config.target_parameters
    if not names_targets or any(module.is_tinker_head for module in adapted):
        fields["target_modules"] = sorted(module.name for module in adapted if not module.parameter)
    return fields


def _plain_key(module: SavedModule, role: Role) -> str:
    if role == "parameter":
        return f"{PEFT_PREFIX}{module.name}"
    if role in _ENDINGS:
        ending = _ENDINGS[role]
    elif "tokens" in module.keys:
        ending = f"token_adapter.base_layer.{role}"
    elif module.has_lora:
        ending = f"base_layer.{role}"
    else:
        ending = role
    return f"{PEFT_PREFIX}{module.name}.{ending}".replace(BARE_MATRIX_AS_MODULE, BARE_MATRIX)
