"""Writes any readable adapter as the plain safetensors folder that PEFT would save."""

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from lorakit.base.errors import AdapterError, Detail, first_line
from lorakit.base.hub import Repository
from lorakit.lora.config import CONFIG_FILE, AdapterConfig
from lorakit.lora.files import Tensors, shapes_of
from lorakit.lora.keys import PEFT_PREFIX, Role, SavedModule, sort_keys
from lorakit.lora.source import WEIGHTS_FILE, AdapterSource, errors_about, text_files
from lorakit.lora.targeting import without_wrappers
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
# Whoever gives such a name expects one file in that format. Other dots are common in folders' names, as in "v1.2".
_FILE_SUFFIXES = (
    ".gguf",
    ".ggml",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".npz",
    ".onnx",
    ".json",
    ".zip",
    ".tar",
    ".gz",
)
_SETTINGS_WITH_NAMES = ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern")


def convert(source: AdapterSource, output: Path, allow_unknown_fields: bool = False, model: str | None = None) -> None:
    """The folder appears whole or not at all, and never in place of anything that has content."""
    output = output.absolute()
    partial = output.parent / f".{output.name}.{secrets.token_hex(4)}.partial"
    try:
        _check_output(output)
        partial.mkdir(parents=True)
        _write(source, partial, allow_unknown_fields, model)
        source.require_unchanged()
        partial.rename(output)
    except (OSError, SafetensorError) as error:
        raise AdapterError("Cannot write ", output, ": ", Detail(first_line(error)), ".") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _check_output(output: Path) -> None:
    is_empty_folder = output.is_dir() and not any(output.iterdir())
    if os.path.lexists(output) and not is_empty_folder:
        raise AdapterError(output, " already exists, and is not overwritten. Give a new folder.")
    suffix = output.suffix.lower()
    if suffix == ".gguf":
        raise AdapterError(
            "convert writes a PEFT folder, and GGUF is not supported. Give a folder's name, "
            "then run llama.cpp's convert_lora_to_gguf.py on that folder."
        )
    if suffix in _FILE_SUFFIXES:
        raise AdapterError(f"convert writes a PEFT folder, not a {suffix} file. Give a folder's name.")


def _write(source: AdapterSource, folder: Path, allow_unknown_fields: bool, model: str | None) -> None:
    config = source.config(allow_unknown_fields)
    tensors = _read_tensors(source, config, model)
    with errors_about(source.weights_path):
        modules = sort_keys(shapes_of(tensors), config)
        plain = {}
        for module in modules:
            for role, key in module.keys.items():
                checked_bits(key, tensors[key])
                # Cloned, since a pickle's tensors may share memory, which safetensors refuses.
                plain[_plain_key(module, role)] = tensors[key].clone()
    save_file(plain, folder / WEIGHTS_FILE, {"format": "pt"})

    fields = _plain_fields(source, config, modules)
    (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n")
    for name, path in text_files(source.repository).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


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
    return any(getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config()))


def _plain_fields(source: AdapterSource, config: AdapterConfig, modules: list[SavedModule]) -> dict[str, Any]:
    fields = dict(source.fields)
    for variant in config.training_extras:
        fields[f"{variant}_config"] = None
    for setting in fields.keys() & _SETTINGS_WITH_NAMES:
        fields[setting] = json.loads(without_wrappers(json.dumps(fields[setting])))
    adapted = [module for module in modules if module.has_lora]
    if not fields.get("target_modules") or any(module.is_tinker_head for module in adapted):
        fields["target_modules"] = sorted(module.name for module in adapted)
    return fields


def _plain_key(module: SavedModule, role: Role) -> str:
    if role in _ENDINGS:
        ending = _ENDINGS[role]
    elif "tokens" in module.keys:
        ending = f"token_adapter.base_layer.{role}"
    elif module.has_lora:
        ending = f"base_layer.{role}"
    else:
        ending = role
    return f"{PEFT_PREFIX}{module.name}.{ending}"
