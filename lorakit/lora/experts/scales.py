"""A saved factor for each expert, as Gemma 4's router has. It becomes a gain on each expert's outputs."""

import torch

from lorakit.backends.protocol import Update
from lorakit.base.errors import AdapterError
from lorakit.lora.base import Target


def move_scales_to_experts(name: str, target: Target, updates: dict[int, Update]) -> None:
    """A backend applies the base's factors itself, so a gain is the saved factor over the base's."""
    saved = updates.pop(target.site).norm
    assert saved is not None
    own = target.weight(0, target.rows)
    for expert in (saved != own).nonzero().flatten().tolist():
        if own[expert] == 0:
            raise AdapterError(f"it changes {name} for expert {expert}, where the base has 0. That is not supported.")
        down = target.scaled[expert]
        update = updates.setdefault(down.site, Update())
        gain, shift = update.gain_and_shift or (torch.ones(down.rows), torch.zeros(down.rows))
        ratio = saved[expert] / own[expert]
        update.gain_and_shift = gain * ratio, shift * ratio
