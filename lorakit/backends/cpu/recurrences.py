"""Hands a recurrent layer's weights to the core."""

from lorakit.backends.cpu import _core
from lorakit.backends.recurrence import DeltaNet, Recurrence, ShortConvolution


def pack(layer: Recurrence) -> _core.Recurrence:
    by_tap = layer.convolution.weight.T.flatten()
    convolution = _core.Convolution(by_tap.tolist(), layer.convolution.bias.tolist(), layer.convolution.site)
    if isinstance(layer, ShortConvolution):
        return _core.Recurrence.short_convolution(convolution)
    heads = _core.Heads(layer.heads.count, layer.heads.key_heads, layer.heads.key_size, layer.heads.value_size)
    norm = _core.GatedNorm(layer.norm.weight.tolist(), layer.norm.epsilon, layer.norm.site)
    scan = (convolution, heads, layer.rates.tolist(), layer.step_bias.tolist(), norm)
    if isinstance(layer, DeltaNet):
        return _core.Recurrence.delta_net(*scan)
    return _core.Recurrence.mamba2(*scan, layer.skip.tolist(), *layer.step_limits)
