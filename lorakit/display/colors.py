"""Colours of middling lightness, which stand out from a white page and from a black one."""

from collections.abc import Iterable
from itertools import cycle

from lorakit.tracing.wording import BASE

_GREY = "#8a8f98"
ALARM = "#e5484d"
HIT = "#2fa35c"
POOL = "#5b8fb0"
_ADAPTERS = ("#3b82f6", "#e08a00", "#a560e8", "#0fa8a8", "#e0609f", "#8ba619", "#b5764a", "#7478f0")


def colors_of(labels: Iterable[str]) -> dict[str, str]:
    """By sorted name, so that views of the same adapters agree."""
    return dict(zip(sorted({*labels} - {BASE}), cycle(_ADAPTERS))) | {BASE: _GREY}
