"""The cache in plain tensors."""

from dataclasses import dataclass

import torch

from lorakit.backends.protocol import CacheLayout, CacheShape, CacheSizes
from lorakit.base.batch import BLOCK_TOKENS


@dataclass
class TorchCache:
    """Each group of attention layers is [layers, keys and values, tokens, heads, head size].

    The recurrent layers' `state` is float32 [layers, slots, floats].
    """

    device: torch.device
    full: torch.Tensor | None = None
    windowed: torch.Tensor | None = None
    state: torch.Tensor | None = None

    @staticmethod
    @torch.inference_mode(False)  # under a caller's inference mode, tensors could never be written outside it
    def allocate(layout: CacheLayout, sizes: CacheSizes, dtype: torch.dtype, device: torch.device) -> "TorchCache":
        def slots(shape: CacheShape | None, blocks: int) -> torch.Tensor | None:
            if shape is None:
                return None
            size = (shape.layers, 2, blocks * BLOCK_TOKENS, shape.heads, shape.head_size)
            return torch.empty(size, dtype=dtype, device=device)

        state = None
        if layout.state:
            size = (layout.state.layers, sizes.state_slots, layout.state.floats)
            state = torch.empty(size, dtype=torch.float32, device=device)
        return TorchCache(device, slots(layout.full, sizes.blocks), slots(layout.windowed, sizes.window_blocks), state)

    def slots(self, window: int) -> torch.Tensor:
        """Of the layers that have this window, where 0 is none."""
        group = self.windowed if window else self.full
        assert group is not None
        return group

    @torch.inference_mode(False)
    def discard(self) -> None:
        # On a CPU a new tensor is not resident until written. A GPU would have to hold both.
        if self.device.type == "cpu":
            self.full = _renewed(self.full)
            self.windowed = _renewed(self.windowed)
            self.state = _renewed(self.state)


def _renewed(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else torch.empty_like(tensor)
