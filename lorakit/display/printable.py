"""Text from a model, a prompt or a file, made safe to show."""

from rich.text import Text

_CONTROL_PICTURES = 0x2400
_VISIBLE = {code: _CONTROL_PICTURES + code for code in range(0x20) if chr(code) not in "\n\t"} | dict.fromkeys(
    [*range(0x7F, 0xA0), *range(0xD800, 0xE000)], ord("\N{REPLACEMENT CHARACTER}")
)


def printable(text: str) -> str:
    """A control character becomes its picture, so it can be seen and cannot drive a terminal."""
    return text.translate(_VISIBLE)


def plain(text: str, style: str = "") -> Text:
    """rich reads markup in a string, but not in a Text."""
    return Text(printable(text), style=style)
