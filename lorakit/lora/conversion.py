"""Writes any readable adapter as the plain safetensors folder that PEFT would save."""

import json
import secrets
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from lorakit.base.errors import AdapterError, Detail, first_line
from lorakit.lora.keys import Role, SavedModule, sort_keys
from lorakit.lora.source import CONFIG_FILE, WEIGHTS_FILE, AdapterSource, blaming
from lorakit.lora.updates import checked_bits
from lorakit.text.loading import TEXT_FILES

_ENDINGS: dict[Role, str] = {
    "down": "lora_A.weight",
    "up": "lora_B.weight",
    "table_down": "lora_embedding_A",
    "table_up": "lora_embedding_B",
    "up_bias": "lora_B.bias",
    "magnitude": "lora_magnitude_vector",
    "tokens": "token_adapter.trainable_tokens_delta",
}


def convert(source: AdapterSource, output: Path, allow_unknown_fields: bool = False) -> None:
    """The folder appears whole or not at all, and never in place of anything that has content."""
    output = output.absolute()
    partial = output.parent / f".{output.name}.{secrets.token_hex(4)}.partial"
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise AdapterError(output, " already exists, and is not overwritten. Give a new folder.")
        partial.mkdir(parents=True)
        _write(source, partial, allow_unknown_fields)
        partial.rename(output)
    except (OSError, SafetensorError) as error:
        raise AdapterError("Cannot write ", output, ": ", Detail(first_line(error)), ".") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(source: AdapterSource, folder: Path, allow_unknown_fields: bool) -> None:
    config, tensors = source.config(allow_unknown_fields), source.tensors()
    with blaming(source.weights_path):
        modules = sort_keys(tensors, config)
        keys = {_plain_key(module, role): key for module in modules for role, key in module.keys.items()}
        for key in keys.values():
            checked_bits(key, tensors[key])
    # Cloned, since a pickle's tensors may share memory, which safetensors refuses.
    save_file({plain: tensors[key].clone() for plain, key in keys.items()}, folder / WEIGHTS_FILE, {"format": "pt"})
    fields = source.fields | {f"{word}_config": None for word in config.training_extras}
    if not fields.get("target_modules"):
        fields["target_modules"] = sorted(module.name for module in modules if module.has_lora)
    (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n")
    for name in TEXT_FILES:
        if path := source.repository and source.repository.file(name):
            shutil.copyfile(path, folder / name)


def _plain_key(module: SavedModule, role: Role) -> str:
    wrapper = "token_adapter.base_layer." if "tokens" in module.keys else "base_layer." if module.has_lora else ""
    return f"base_model.model.{module.name}.{_ENDINGS.get(role, wrapper + role)}"
