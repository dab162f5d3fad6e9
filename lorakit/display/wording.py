"""How views and explanations write times, sizes, counts, requests and adapters."""

from collections.abc import Mapping

BASE = "base"
_ID_CHARACTERS = 8


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    if seconds >= 0.01:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds * 1000:.1f} ms"


def byte_size(count: int) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    if count >= 2**20:
        return f"{count / 2**20:,.1f} MiB"
    return f"{count / 2**10:,.1f} KiB"


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def short_id(request_id: str | None) -> str:
    return (request_id or "unknown")[:_ID_CHARACTERS]


def adapter_label(adapter: str | Mapping[str, float] | None) -> str:
    if isinstance(adapter, Mapping):
        return " + ".join(f"{weight:g}*{name}" for name, weight in adapter.items())
    if adapter is None:
        return BASE
    return f"{BASE} (adapter)" if adapter == BASE else adapter


def adapter_phrase(adapter: str | None) -> str:
    return "the base model" if adapter is None else f"adapter {adapter!r}"


def clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"
