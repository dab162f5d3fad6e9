"""How explanations and views spell times, counts, requests and adapters."""

from collections.abc import Mapping

BASE = "base"
_ID_CHARACTERS = 8


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def short_id(request_id: str | None) -> str:
    return (request_id or "unknown")[:_ID_CHARACTERS]


def adapter_label(adapter: str | Mapping[str, float] | None) -> str:
    if isinstance(adapter, Mapping):
        return " + ".join(f"{weight:g}*{name}" for name, weight in adapter.items())
    return BASE if adapter is None else adapter


def adapter_phrase(adapter: str | None) -> str:
    return "the base model" if adapter is None else f"adapter {adapter!r}"


def clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"
