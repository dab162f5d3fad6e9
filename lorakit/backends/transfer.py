"""Sends a step's small arrays to the device."""

from typing import Any

import numpy as np
import torch


def send(values: Any, device: torch.device, dtype: Any = None) -> torch.Tensor:
    """The host does not wait, as it might for a copy from ordinary memory. `dtype` is numpy's."""
    host = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
