"""A short prompt, on which each way to run a model is compared with one plain pass."""

import math

import torch

from lorakit.base.errors import ModelError
from lorakit.models.foreign.layers import Layers, Wanted

TOKENS = tuple(range(3, 16))
NEIGHBOUR = (17, 2, 19)  # another sequence, which must leave no trace in the first
CUT = 7  # where the prompt is cut. The logits from there on are compared

_ROUNDING_IN_FLOAT32 = 1e-4
_ROUNDING_IN_16_BITS = 0.1


class Probe:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._tolerance = _ROUNDING_IN_FLOAT32 if layers.model.dtype == torch.float32 else _ROUNDING_IN_16_BITS
        self._expected = self._plain_logits(TOKENS)

    def error(self, logits: torch.Tensor) -> float:
        """Of the logits from the cut on. Infinite if rounding does not explain it."""
        error = _relative_error(logits, self._expected[CUT:])
        return error if error <= self._tolerance else math.inf

    def require_causal(self) -> None:
        if not self._expected.softmax(-1).isfinite().all():
            raise ModelError("its logits are not finite in transformers itself")
        other_ending = self._plain_logits(TOKENS[:CUT] + TOKENS[CUT:][::-1])
        # The shapes are the same, and so are the bits, unless experts get other rows to multiply.
        has_experts = any("expert" in name for name, _ in self._layers.model.named_parameters())
        tolerance = self._tolerance if has_experts else _ROUNDING_IN_FLOAT32 / 10
        if not _relative_error(other_ending[:CUT], self._expected[:CUT]) <= tolerance:
            raise ModelError("it is not a causal language model: a token's logits depend on the tokens after it")

    def _plain_logits(self, token_ids: tuple[int, ...]) -> torch.Tensor:
        rows = len(token_ids)
        return self._layers.run(token_ids, [()] * rows, Wanted(range(rows)), use_cache=False).logits


def _relative_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    is_scored = expected > torch.finfo(torch.float16).min  # some models rule tokens out
    return float((logits - expected)[is_scored].norm() / expected[is_scored].norm())
