"""Mixers that keep a state of fixed size, where attention keeps every token's keys and values."""

from dataclasses import dataclass

import torch

from lorakit.backends.protocol import ActivationName
from lorakit.backends.recurrence import Convolution, DeltaNet, GatedNorm, Heads, Mamba2, Recurrence, ShortConvolution
from lorakit.models.layers.block import ResidualStream
from lorakit.models.packing import Packed, Packer


@dataclass(frozen=True)
class ScanShape:
    hidden_size: int
    heads: Heads
    taps: int
    norm_epsilon: float

    @property
    def channels(self) -> int:
        """Of the convolution, which covers the queries, the keys and the values."""
        return 2 * self.heads.key_width + self.heads.value_width

    def obstacle(self, activation: ActivationName) -> str | None:
        """Why such a layer cannot be built, if it cannot."""
        if activation != "silu":
            return "lorakit's recurrent layers have only the activation 'silu'"
        if self.heads.key_heads < 1 or self.heads.count % self.heads.key_heads:
            return "the heads of its recurrent layers are not a multiple of the groups that share their keys"
        return None


class RecurrentMixer:
    """A projection, a recurrence and another projection. The functions below build each kind."""

    def __init__(
        self,
        packer: Packer,
        recurrence: Recurrence,
        *,
        norm: Packed,
        input_projection: Packed,
        output_projection: Packed,
        output_norm: Packed | None = None,
    ) -> None:
        self._norm = norm
        self._input = input_projection
        self._state_layer = packer.caches.add_state(recurrence.state_floats)
        self._recurrence = packer.backend.pack_recurrence(recurrence)
        self._output = output_projection
        self._output_norm = output_norm

    def forward(self, stream: ResidualStream, is_last: bool) -> bool:
        ops = stream.ops
        rows = ops.linear(stream.normalized(self._norm), *self._input)
        rows = ops.recur(rows, self._state_layer, self._recurrence)
        if is_last:  # nothing reads the other rows, now that they are in the state
            rows = stream.keep_output_rows(rows)
        stream.layer_output = ops.linear(rows, *self._output)
        if self._output_norm:
            ops.normalize(stream.layer_output, *self._output_norm, 0, 1)
        return True


def short_convolution(
    packer: Packer,
    module: str,
    size: int,
    taps: int,
    *,
    norm: Packed,
    output_norm: Packed | None,
    bias: bool,
) -> RecurrentMixer:
    return RecurrentMixer(
        packer,
        ShortConvolution(_read_convolution(packer, f"{module}.conv", size, taps, bias)),
        norm=norm,
        input_projection=packer.linear({f"{module}.in_proj": 3 * size}, size, bias),
        output_projection=packer.linear({f"{module}.out_proj": size}, size, bias),
        output_norm=output_norm,
    )


def delta_net(packer: Packer, module: str, shape: ScanShape, *, norm: Packed) -> RecurrentMixer:
    heads = shape.heads
    projections = {
        f"{module}.in_proj_qkv": shape.channels,
        f"{module}.in_proj_z": heads.value_width,
        f"{module}.in_proj_b": heads.count,
        f"{module}.in_proj_a": heads.count,
    }
    recurrence = DeltaNet(
        _read_convolution(packer, f"{module}.conv1d", shape.channels, shape.taps, has_bias=False),
        heads,
        rates=_read_floats(packer, f"{module}.A_log", heads.count).exp(),
        step_bias=_read_floats(packer, f"{module}.dt_bias", heads.count),
        norm=_read_norm(packer, f"{module}.norm", heads.value_size, shape.norm_epsilon),
    )
    return RecurrentMixer(
        packer,
        recurrence,
        norm=norm,
        input_projection=packer.linear(projections, shape.hidden_size),
        output_projection=packer.linear({f"{module}.out_proj": shape.hidden_size}, heads.value_width),
    )


def mamba2(
    packer: Packer,
    module: str,
    shape: ScanShape,
    *,
    norm: Packed,
    step_limits: tuple[float, float],
    bias: bool,
    convolution_bias: bool,
) -> RecurrentMixer:
    heads = shape.heads
    recurrence = Mamba2(
        _read_convolution(packer, f"{module}.conv1d", shape.channels, shape.taps, convolution_bias),
        heads,
        rates=_read_floats(packer, f"{module}.A_log", heads.count).exp(),
        step_bias=_read_floats(packer, f"{module}.dt_bias", heads.count),
        norm=_read_norm(packer, f"{module}.norm", heads.value_width, shape.norm_epsilon),
        skip=_read_floats(packer, f"{module}.D", heads.count),
        step_limits=step_limits,
    )
    outputs = heads.value_width + shape.channels + heads.count
    return RecurrentMixer(
        packer,
        recurrence,
        norm=norm,
        input_projection=packer.linear({f"{module}.in_proj": outputs}, shape.hidden_size, bias),
        output_projection=packer.linear({f"{module}.out_proj": shape.hidden_size}, heads.value_width, bias),
    )


def _read_convolution(packer: Packer, module: str, channels: int, taps: int, has_bias: bool) -> Convolution:
    weight = _read_floats(packer, f"{module}.weight", channels, 1, taps)[:, 0]
    bias = _read_floats(packer, f"{module}.bias", channels) if has_bias else None
    site = packer.vector_site(module, weight, bias)
    return Convolution(weight, weight.new_zeros(channels) if bias is None else bias, site)


def _read_norm(packer: Packer, module: str, size: int, epsilon: float) -> GatedNorm:
    weight = _read_floats(packer, f"{module}.weight", size)
    return GatedNorm(weight, epsilon, packer.vector_site(module, weight, None))


def _read_floats(packer: Packer, key: str, *shape: int) -> torch.Tensor:
    return packer.checkpoint.read(key, *shape).float()
