"""The Modelfile from which Ollama makes a model of a base and a GGUF adapter."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lorakit.base.errors import AdapterError
from lorakit.base.hub import ModelIdentity, is_path

_NEEDS_NO_QUOTES = re.compile(r"[\w./:+-]+")


@dataclass(frozen=True)
class Modelfile:
    text: str
    download: str | None  # the command that puts the base where the text expects it

    @classmethod
    def of(cls, base: ModelIdentity, adapter: Path, stops: list[str], ollama_base: str | None) -> Self:
        """`ollama_base` is the base's name in Ollama, or its GGUF file."""
        adapter = adapter.absolute()
        download = None
        if ollama_base:
            origin = str(Path(ollama_base).absolute()) if Path(ollama_base).exists() else ollama_base
        elif is_path(base.name) and not base.hub_id:
            origin = str(base.folder)
        else:
            # Ollama refuses a folder of the hub's cache, whose files are links that lead out of it.
            assert base.hub_id is not None
            origin = str(adapter.with_name(Path(base.hub_id).name))
            revision = ["--revision", base.revision] if base.revision else []
            download = shlex.join(["hf", "download", base.hub_id, *revision, "--local-dir", origin])
        lines = [f"FROM {_quoted(origin)}", f"ADAPTER {_quoted(str(adapter))}"]
        lines += [f"PARAMETER stop {_quoted(stop)}" for stop in stops]
        return cls("\n".join(lines), download)


def _quoted(value: str) -> str:
    """Ollama has no escapes. It strips the outer quotes, ends a value at a line's end, and drops unprintables."""
    if not value.isprintable():
        raise AdapterError(f"A Modelfile cannot hold {value!r}, which has an unprintable character. Rename it.")
    if _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    quote = '"""' if '"' in value else '"'
    return f"{quote}{value}{quote}"
