"""Finds room for `lora_bias` in a base whose projections have no bias."""

import copy

from lorakit.base.errors import AdapterError
from lorakit.export.base_model import BaseModel
from lorakit.lora.base import plain_name


def switch_on_biases(model: BaseModel, needed: set[str]) -> tuple[list[str], dict[str, int]]:
    """The config's flags that give the `needed` biases, and the size of every bias that they add, by name.

    Each family has its own flags, such as `attention_bias`, so each is tried on a skeleton.
    """
    flags: list[str] = []
    sizes: dict[str, int] = {}
    if not needed:
        return flags, sizes
    for flag, value in model.text_config.to_dict().items():
        if value is not False or "bias" not in flag:
            continue
        added = _added_by(flag, model)
        if needed & added.keys():
            flags.append(flag)
            sizes |= added
    if missing := needed - sizes.keys():
        raise AdapterError(
            f"lora_bias cannot be merged: it needs the tensor {min(missing)}, and a {model.config.model_type} "
            "model cannot have that. Serve the adapter as it is, or train it without lora_bias."
        )
    return flags, sizes


def _added_by(flag: str, model: BaseModel) -> dict[str, int]:
    config = copy.deepcopy(model.config)
    setattr(config.get_text_config(), flag, True)
    before = model.skeleton.state_dict()
    after = model.build_skeleton(config).state_dict()
    return {plain_name(name): len(tensor) for name, tensor in after.items() if name not in before}
