"""An engine's adapters and memory, drawn from its `stats()`."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.display.colors import KV_CACHE, adapter_colors
from lorakit.display.markup import FAINT, Html, aside, chip, join, table, tag, view
from lorakit.display.printable import plain
from lorakit.display.wording import byte_size, counted

_MOST_ADAPTERS_SHOWN = 24
_BAR_CELLS = 30


class EngineView:
    def __init__(self, stats: Mapping[str, Any], adapters: list[str]) -> None:
        self._stats = stats
        self._shown_adapters = adapters[:_MOST_ADAPTERS_SHOWN]
        self._adapter_count = len(adapters)
        self._colors = adapter_colors(self._shown_adapters)
        total_blocks = stats["kv_cache_tokens"] / BLOCK_TOKENS
        self._share_in_use = stats["kv_blocks_in_use"] / total_blocks
        self._share_cached = stats["kv_blocks_cached"] / total_blocks

    def html(self) -> str:
        chips = [join([chip(name, self._colors[name]), " "]) for name in self._shown_adapters]
        rows = [
            ("Adapters", join([*chips, self._after_adapters()])),
            *self._rows(),
            ("Cache use", self._bar_html()),
        ]
        return view(tag("b", self._stats["model"]), aside(self._subtitle()), table(rows))

    def rich(self) -> Group:
        names = [plain(f"{name}  ", self._colors[name]) for name in self._shown_adapters]
        grid = Table.grid(padding=(0, 2))
        grid.add_row(plain("Adapters", "bold"), Text.assemble(*names, self._after_adapters()))
        for name, value in self._rows():
            grid.add_row(plain(name, "bold"), plain(value))
        grid.add_row(plain("Cache use", "bold"), self._bar_rich())
        return Group(plain(self._stats["model"], "bold"), plain(self._subtitle(), "dim"), grid)

    def _subtitle(self) -> str:
        stats = self._stats
        backend = f"{stats['backend']} backend"
        if stats["cpu_level"]:
            backend += f" ({stats['cpu_level']}, {counted(stats['threads'], 'thread')})"
        numbers = stats["dtype"]
        if stats["quantization"]:
            numbers += f" · quantised ({stats['quantization']})"
        return f"{numbers} · {backend} · context of {stats['max_model_len']:,} tokens"

    def _after_adapters(self) -> str:
        if self._adapter_count == 0:
            return "none"
        not_shown = self._adapter_count - len(self._shown_adapters)
        return f"and {not_shown:,} more" if not_shown else ""

    def _rows(self) -> list[tuple[str, str]]:
        stats = self._stats
        requests = (
            f"{stats['requests_running']:,} running, {stats['requests_waiting']:,} waiting, "
            f"{stats['requests_finished']:,} finished; {stats['cached_tokens']:,} of "
            f"{counted(stats['prompt_tokens'], 'prompt token')} from the cache"
        )
        adapter_bytes = byte_size(stats["adapter_bytes"])
        kv_cache = (
            f"{byte_size(stats['kv_bytes'])}: {self._share_in_use:.0%} in use and "
            f"{self._share_cached:.0%} cached, of {stats['kv_cache_tokens']:,} tokens"
        )
        rows = [
            ("Requests", requests),
            ("Base weights", byte_size(stats["weight_bytes"])),
            (
                "Adapter weights",
                f"{adapter_bytes} for the {stats['adapters_resident']:,} in memory",
            ),
            ("KV cache", kv_cache),
        ]
        if stats["state_slots"]:
            slots = f"{stats['state_slots_in_use']:,} in use and {stats['state_slots_cached']:,} cached"
            total = counted(stats["state_slots"], "slot")
            rows.append(("Recurrent state", f"{byte_size(stats['state_bytes'])}: {slots}, of {total}"))
        if stats["image_cache_memory"]:
            limit = byte_size(stats["image_cache_memory"])
            rows.append(("Image cache", f"{byte_size(stats['image_bytes'])} of {limit}"))
        return rows

    def _bar_html(self) -> Html:
        return tag(
            "div",
            tag("div", style=f"width:{self._share_in_use:.1%};background:{KV_CACHE};opacity:1"),
            tag("div", style=f"width:{self._share_cached:.1%};background:{KV_CACHE};opacity:0.5"),
            style=f"display:flex;width:260px;height:10px;margin-top:5px;background:{FAINT}",
        )

    def _bar_rich(self) -> Text:
        in_use = round(self._share_in_use * _BAR_CELLS)
        held = round((self._share_in_use + self._share_cached) * _BAR_CELLS)
        bar = "█" * in_use + "▒" * (held - in_use)
        return plain(bar.ljust(_BAR_CELLS, "·"), KV_CACHE)
