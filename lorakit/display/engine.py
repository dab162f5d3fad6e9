"""An engine's adapters and memory."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.display.colors import POOL, colors_of
from lorakit.display.markup import FAINT, Html, aside, chip, join, table, tag, view
from lorakit.display.printable import plain
from lorakit.tracing.wording import counted

_MOST_ADAPTERS_SHOWN = 24
_BAR_CELLS = 30


class EngineView:
    def __init__(self, stats: Mapping[str, Any], adapters: list[str]) -> None:
        self._stats = stats
        self._names = adapters[:_MOST_ADAPTERS_SHOWN]
        self._colors = colors_of(self._names)
        unlisted = len(adapters) - len(self._names)
        self._after_names = f"and {unlisted:,} more" if unlisted else "" if adapters else "none"
        blocks = stats["kv_cache_tokens"] / BLOCK_TOKENS
        self._in_use, self._cached = stats["kv_blocks_in_use"] / blocks, stats["kv_blocks_cached"] / blocks

    def html(self) -> str:
        chips = (join([chip(name, self._colors[name]), " "]) for name in self._names)
        rows = [("Adapters", join([*chips, self._after_names])), *self._rows(), ("Pool use", self._bar_html())]
        return view(tag("b", self._stats["model"]), aside(self._setting()), table(rows))

    def rich(self) -> Group:
        names = [plain(f"{name}  ", self._colors[name]) for name in self._names]
        grid = Table.grid(padding=(0, 2))
        grid.add_row(plain("Adapters", "bold"), Text.assemble(*names, self._after_names))
        for name, value in self._rows():
            grid.add_row(plain(name, "bold"), plain(value))
        in_use, held = round(self._in_use * _BAR_CELLS), round((self._in_use + self._cached) * _BAR_CELLS)
        grid.add_row(plain("Pool use", "bold"), plain(("█" * in_use).ljust(held, "▒").ljust(_BAR_CELLS, "·"), POOL))
        return Group(plain(self._stats["model"], "bold"), plain(self._setting(), "dim"), grid)

    def _setting(self) -> str:
        stats = self._stats
        level = f" ({stats['cpu_level']}, {counted(stats['threads'], 'thread')})" if stats["cpu_level"] else ""
        return f"{stats['dtype']} · {stats['backend']} backend{level} · context of {stats['max_model_len']:,} tokens"

    def _rows(self) -> list[tuple[str, str]]:
        stats = self._stats
        requests = f"{stats['requests_running']:,} running, {stats['requests_waiting']:,} waiting"
        hits = f"{stats['cached_tokens']:,} of {counted(stats['prompt_tokens'], 'prompt token')} from the cache"
        pool = f"{self._in_use:.0%} in use and {self._cached:.0%} cached, of {stats['kv_cache_tokens']:,} tokens"
        images = f"{_size(stats['image_bytes'])} of {_size(stats['image_cache_memory'])}"
        return [
            ("Requests", f"{requests}, {stats['requests_finished']:,} finished; {hits}"),
            ("Base weights", _size(stats["weight_bytes"])),
            ("Adapter weights", f"{_size(stats['adapter_bytes'])} for the {stats['adapters_resident']:,} in memory"),
            ("K/V pool", f"{_size(stats['kv_bytes'])}: {pool}"),
            *([("Image cache", images)] if stats["image_cache_memory"] else []),
        ]

    def _bar_html(self) -> Html:
        parts = (
            tag("div", style=f"width:{share:.1%};background:{POOL};opacity:{opacity}")
            for share, opacity in ((self._in_use, 1), (self._cached, 0.5))
        )
        return tag("div", *parts, style=f"display:flex;width:260px;height:10px;margin-top:5px;background:{FAINT}")


def _size(count: int) -> str:
    scale, unit = next((each for each in ((2**30, "GiB"), (2**20, "MiB")) if count >= each[0]), (2**10, "KiB"))
    return f"{count / scale:,.1f} {unit}"
