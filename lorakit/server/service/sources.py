"""Keeps the adapters that requests name inside the adapter folders, and to safetensors."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from lorakit.base.errors import AdapterError
from lorakit.base.hub import is_path
from lorakit.lora.links import is_inside, real_path
from lorakit.lora.source import open_source


class AllowedSources:
    def __init__(self, adapter_dir: Path | None, more_folders: Iterable[Path], allow_hub: bool) -> None:
        self.served = [real_path(adapter_dir)] if adapter_dir else []  # for any client
        self._admin_folders = [*self.served, *map(real_path, more_folders)]
        self._allow_hub = allow_hub

    def for_admin(self, source: str) -> str:
        """What the engine may be given for an admin's `source`."""
        path = _find(source, self._admin_folders)
        if path:
            return _weights_in(path, self._admin_folders)
        if self._is_hub_id(source):
            return source
        # The same words whether or not it exists, so that a request cannot map the disk.
        about_hub = "" if self._allow_hub else " The hub is off without --allow-hub."
        raise AdapterError(
            "That path is not in the server's adapter folders. Check its spelling, copy the adapter "
            f"under --adapter-dir, or start the server with --allow-folder DIR.{about_hub}"
        )

    def for_request(self, wanted: str, shadowed: Container[str]) -> tuple[str, str | None]:
        """For a path or a hub id in place of a name, as LoRAX takes: the name, and its source if it needs loading.

        A subfolder of the served folder goes by its own name, unless that is `shadowed` by an adapter from elsewhere.
        """
        path = _find(wanted, self.served)
        if path and path.is_dir():
            parts = path.relative_to(self.served[0]).parts
            if len(parts) == 1 and parts[0] not in shadowed:
                return parts[0], None
            if parts and not any(part.startswith(".") for part in parts):
                return "/".join([".", *parts]), _weights_in(path, self.served)
        return wanted, wanted if self._is_hub_id(wanted) else None

    def _is_hub_id(self, source: str) -> bool:
        return self._allow_hub and "/" in source and ".." not in source and not is_path(source)


def _find(source: str, folders: list[Path]) -> Path | None:
    """A relative path may start from the working folder or from an adapter folder."""
    if not source.isprintable():
        return None
    for start in (Path(), *folders):
        path = real_path(start / source)
        if is_inside(path, folders) and os.path.lexists(path):
            return path
    return None


def _weights_in(path: Path, folders: list[Path]) -> str:
    """The file itself, so that no pickle can take its place between this check and the reading."""
    return str(open_source(path, allow_pickle=False, within=folders).weights_path)
