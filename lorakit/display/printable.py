"""Text from a model, a prompt or a file, made safe to show."""

from rich.text import Text

_FIRST_CONTROL_PICTURE = 0x2400
_WITH_A_PICTURE = [code for code in range(0x20) if chr(code) not in "\n\t"]
_WITHOUT_A_PICTURE = [*range(0x7F, 0xA0), *range(0xD800, 0xE000)]  # more controls, and surrogates

_REPLACEMENTS = {code: _FIRST_CONTROL_PICTURE + code for code in _WITH_A_PICTURE}
_REPLACEMENTS |= dict.fromkeys(_WITHOUT_A_PICTURE, ord("\N{REPLACEMENT CHARACTER}"))


def printable(text: str) -> str:
    """A control character becomes its picture, so it can be seen and cannot drive a terminal."""
    return text.translate(_REPLACEMENTS)


def plain(text: str, style: str = "") -> Text:
    """rich reads markup in a string, but not in a Text."""
    return Text(printable(text), style=style)
