"""The adapters of a server's engine: what a request's `model` means, and the changes that admins make."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from lorakit.base.errors import AdapterError, OptionError
from lorakit.base.hub import hub_id_of
from lorakit.display.wording import BASE
from lorakit.engine.core import EngineCore
from lorakit.lora.registry import AdapterRegistry
from lorakit.server.options import ServerOptions
from lorakit.server.service.protocol import ModelChoice
from lorakit.server.service.sources import AllowedSources

# What clients of TGI, and huggingface-hub's, send when their user names no model.
_PLACEHOLDERS = ("tgi", "dummy")


class Catalog:
    def __init__(self, core: Callable[[], EngineCore], options: ServerOptions) -> None:
        self._core = core
        self._base_names = {"", core().model.name, hub_id_of(core().model.name)}  # LoRAX's clients send ""
        self._default_names = {*_PLACEHOLDERS, *options.served_model_name}
        for name in options.served_model_name:
            if self._is_taken(name) and name != core().intake.default_adapter:
                raise OptionError(f"served_model_name is {name!r}, and so is an adapter's name. Change one of them.")
        folders = [*options.allow_folder, *self._registry.loaded_folders()]
        self._sources = AllowedSources(self._registry.served_folder, folders, options.allow_hub)
        # A thread each, so that a slow download holds up neither an admin nor the tokenising of prompts.
        self._admin_thread = ThreadPoolExecutor(1, "lorakit-load")
        self._request_thread = ThreadPoolExecutor(1, "lorakit-load")

    def loaded(self) -> list[str]:
        """Without those of the adapter folder, which come and go by themselves."""
        return [name for name, entry in list(self._registry.entries.items()) if not entry.from_directory]

    def digest_of(self, name: str) -> bytes | None:
        """None unless it is among the `loaded`."""
        entry = self._registry.entries.get(name)
        return entry.version.digest if entry and not entry.from_directory else None

    async def adapter_for(self, model: ModelChoice) -> ModelChoice:
        """As the engine's `adapter=`, where None is the base."""
        if isinstance(model, dict):
            blend: dict[str, float] = {}
            for wanted, weight in model.items():
                name = await self.name_for(wanted)
                blend[name] = blend.get(name, 0.0) + weight
            return blend
        if model is None or (model in self._default_names and not self._is_taken(model)):
            return self._core().intake.default_adapter
        if model in self._base_names and model not in self._registry.entries:
            return None
        if model == BASE and not self._is_taken(model):
            return None
        return await self.name_for(model)

    async def name_for(self, wanted: str) -> str:
        """A path or a hub id may stand in place of a name, and is then loaded."""
        if "/" not in wanted or wanted in self._registry.entries:
            return wanted
        name, source = await asyncio.to_thread(self._sources.for_request, wanted, self.loaded())
        if source and name not in self._registry.entries:
            await asyncio.wrap_future(self._request_thread.submit(self._load_for_request, name, source))
        return name

    async def load(self, name: str, source: str | None, replace: bool) -> None:
        await asyncio.wrap_future(self._admin_thread.submit(self._load, name, source, replace))

    async def unload(self, name: str) -> None:
        await asyncio.wrap_future(self._admin_thread.submit(self._core().unload_adapter, name))

    def close(self) -> None:
        for thread in (self._admin_thread, self._request_thread):
            thread.shutdown(wait=False, cancel_futures=True)

    @property
    def _registry(self) -> AdapterRegistry:
        return self._core().registry

    def _is_taken(self, name: str) -> bool:
        """By a damaged adapter too, which must be refused and not passed over for the base."""
        folder = self._registry.served_folder
        is_in_folder = folder is not None and os.path.lexists(folder / name)
        return is_in_folder or name in self._registry.entries

    def _load_for_request(self, name: str, source: str) -> None:
        self._registry.load_for_request(name, source, self._sources.served)
        self._core().driver.flush()

    def _load(self, name: str, source: str | None, may_replace: bool) -> None:
        if not may_replace and name in self.loaded():
            raise already_loaded(name)
        if source is None:
            self._core().reload_adapter(name)
        else:
            self._core().load_adapter(name, self._sources.for_admin(source))


def already_loaded(name: str) -> AdapterError:
    return AdapterError(f"An adapter named {name!r} has already been loaded. Set load_inplace to replace it.")
