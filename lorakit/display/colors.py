"""Colours of middling lightness, which stand out from a white page and from a black one."""

from collections.abc import Iterable
from itertools import cycle

from lorakit.display.wording import BASE

ALARM = "#e5484d"
HIT = "#2fa35c"
KV_CACHE = "#5b8fb0"
_GREY = "#8a8f98"
_PALETTE = ("#3b82f6", "#e08a00", "#a560e8", "#0fa8a8", "#e0609f", "#8ba619", "#b5764a", "#7478f0")


def adapter_colors(labels: Iterable[str]) -> dict[str, str]:
    """Given out in the order of names, so that views of the same adapters agree."""
    names = sorted(set(labels) - {BASE})
    colors = dict(zip(names, cycle(_PALETTE)))
    colors[BASE] = _GREY
    return colors
