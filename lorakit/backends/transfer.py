"""Sends a step's small arrays to the device."""

from typing import Any

import numpy as np
import torch


def send(values: Any, device: torch.device, dtype: Any = None) -> torch.Tensor:
    """`dtype` is numpy's."""
    host = torch.from_numpy(np.ascontiguousarray(values, dtype))
    if device.type != "cuda":
        return host.to(device)
    # The host might have to wait for a copy from ordinary memory.
    return host.pin_memory().to(device, non_blocking=True)
