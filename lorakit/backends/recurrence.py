"""The three kinds of recurrent layer: all that happens between their input and output projections.

Tensors are float32. A `site` is where an adapter may bring its own values for the tensor beside it.
"""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch

# Under the root of a query's or a key's squared length, in a delta net.
LENGTH_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class Convolution:
    """Causal, and on each channel alone. Its state is its inputs at the last `taps - 1` tokens."""

    weight: torch.Tensor  # [channels, taps]. The last tap multiplies the token's own input
    bias: torch.Tensor  # [channels]
    site: int  # an update's shift is added to the bias

    @property
    def channels(self) -> int:
        return self.weight.shape[0]

    @property
    def taps(self) -> int:
        return self.weight.shape[1]

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels

    def to(self, device: torch.device) -> Self:
        return replace(self, weight=self.weight.to(device), bias=self.bias.to(device))


@dataclass(frozen=True, eq=False)
class GatedNorm:
    """The RMS norm at the end of a scan. Its gate goes through SiLU."""

    weight: torch.Tensor
    epsilon: float
    site: int

    def to(self, device: torch.device) -> Self:
        return replace(self, weight=self.weight.to(device))


@dataclass(frozen=True)
class Heads:
    """Each head's state is a matrix, which gives a value when it is multiplied by a key or a query."""

    count: int
    key_heads: int  # neighbouring heads share their keys and queries. Mamba-2 calls these groups
    key_size: int
    value_size: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.count * self.value_size

    @property
    def state_floats(self) -> int:
        return self.value_width * self.key_size


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """LFM2's. A row is [input gate, output gate, x], and gives output gate * convolution(input gate * x)."""

    convolution: Convolution

    @property
    def state_floats(self) -> int:
        return self.convolution.state_floats

    def to(self, device: torch.device) -> Self:
        return replace(self, convolution=self.convolution.to(device))


@dataclass(frozen=True, eq=False)
class Scan:
    """A convolution with SiLU, and then a matrix for each head that each token decays and writes to.

    step = softplus(the row's step + step_bias), and decay = exp(-rate * step).
    """

    convolution: Convolution
    heads: Heads
    rates: torch.Tensor  # [heads]
    step_bias: torch.Tensor  # [heads]
    norm: GatedNorm

    @property
    def state_floats(self) -> int:
        return self.convolution.state_floats + self.heads.state_floats

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            convolution=self.convolution.to(device),
            rates=self.rates.to(device),
            step_bias=self.step_bias.to(device),
            norm=self.norm.to(device),
        )


@dataclass(frozen=True, eq=False)
class DeltaNet(Scan):
    """Qwen3.5's. A row is [queries, keys, values, gate, strengths, steps]. The first three are convolved.

    Queries and keys are scaled to a length of 1. Then, for each head:

        state *= decay
        state += outer(sigmoid(strength) * (value - state @ key), key)
        output = norm(state @ query / sqrt(key size)) * silu(gate)
    """


@dataclass(frozen=True, eq=False)
class Mamba2(Scan):
    """A row is [gate, values, keys, queries, steps], or in Mamba's terms [z, x, B, C, dt].

    Values, keys and queries are convolved. Then, for each head:

        state = decay * state + outer(step * value, key)
        output = (state @ query + skip * value) * silu(gate)

    The norm comes last. It acts on each group of heads, and has a weight for every output.
    """

    skip: torch.Tensor  # [heads]
    step_limits: tuple[float, float]

    def to(self, device: torch.device) -> Self:
        return replace(super().to(device), skip=self.skip.to(device))


Recurrence: TypeAlias = ShortConvolution | DeltaNet | Mamba2
