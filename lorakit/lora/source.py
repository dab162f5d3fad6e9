"""From what a user typed to the two files of an adapter."""

from dataclasses import dataclass
from pathlib import Path

from lorakit.errors import AdapterError
from lorakit.hub import Repository
from lorakit.lora.config import CONFIG_FILE

WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class AdapterFiles:
    config: Path
    weights: Path


def find_files(source: object) -> AdapterFiles:
    repository = Repository(source, AdapterError)
    config = repository.file(CONFIG_FILE)
    if config is None:
        raise AdapterError(
            f"{repository.name} has no {CONFIG_FILE}. Give the folder that PEFT's save_pretrained wrote."
        )
    weights = repository.file(WEIGHTS_FILE)
    if weights is None:
        raise AdapterError(
            f"{repository.name} has no {WEIGHTS_FILE}. Pickled weights (.bin) are not supported: "
            "load them in PEFT and call save_pretrained."
        )
    return AdapterFiles(config, weights)
