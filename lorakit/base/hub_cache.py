"""What the Hugging Face hub's local cache can tell without asking the hub."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub

# Every model has one of these, and every adapter the other.
_CONFIG_FILES = ("config.json", "adapter_config.json")
_TOKENIZER_SETTINGS = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# No loader asks for these, so they come only with a download of the whole repository.
_SIGNS_OF_A_WHOLE_DOWNLOAD = ("README.md", ".gitattributes")
# Beside the hub's own record of absent files, which it keeps only when a 404 names the commit. A mirror's may not.
_ABSENT_ON_MIRROR = ".lorakit-absent"
_ABSENT_ON_HUB = ".no_exist"
# `snapshot_download` keeps a list of each commit's files here, even if it fetches only some of them.
_LISTINGS = "trees"


@dataclass(frozen=True)
class Snapshot:
    """The cached files of one commit of a repository."""

    root: Path
    subfolder: str

    @classmethod
    def find(cls, hub_id: str, revision: str | None, subfolder: str = "") -> Self | None:
        for config in _CONFIG_FILES:
            name = f"{subfolder}/{config}".lstrip("/")
            try:
                path = huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision)
            except (OSError, ValueError):  # the id and the revision may be anything that a config says
                return None
            if isinstance(path, str):
                return cls.holding(Path(path), name, subfolder)
        return None

    @classmethod
    def holding(cls, path: Path, name: str, subfolder: str) -> Self:
        """`name` is the file's path in its repository."""
        return cls(path.parents[name.count("/")], subfolder)

    @property
    def commit(self) -> str:
        return self.root.name

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    def implies_absent(self, name: str) -> bool:
        """Whether a file that it lacks can be taken not to exist, where no list of the commit's files tells.

        PEFT fetches only an adapter's config and weights, so its own chat template may simply not be here.
        A tokenizer brings the templates, but not the file that names the end tokens.
        """
        if self._listed_files() is not None or not any(self.folder.glob("*.safetensors")):
            return False
        if any(map(self.has, _SIGNS_OF_A_WHOLE_DOWNLOAD)):
            return True
        return self._tokenizer_was_fetched() and Path(name).name != GENERATION_FILE

    def has(self, name: str) -> bool:
        return (self.root / name).is_file()

    def is_absent_on_hub(self, name: str) -> bool:
        listed = self._listed_files()
        if listed is not None:
            return name not in listed
        return self._record(_ABSENT_ON_HUB, name).is_file()

    def was_absent_on_mirror(self, name: str) -> bool:
        return self._record(_ABSENT_ON_MIRROR, name).is_file()

    def record_absent_on_mirror(self, name: str) -> None:
        record = self._record(_ABSENT_ON_MIRROR, name)
        with suppress(OSError):  # the cache may be read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()

    def _tokenizer_was_fetched(self) -> bool:
        """Or was asked for in vain. Whoever loads a tokenizer fetches its chat templates too."""
        settings = f"{self.subfolder}/{_TOKENIZER_SETTINGS}".lstrip("/")
        if self.has(settings):
            return any((self.folder / name).exists() for name in VOCABULARY_FILES)
        return self.is_absent_on_hub(settings)

    def _listed_files(self) -> set[str] | None:
        listing = self.root.parents[1] / _LISTINGS / f"{self.commit}.json"
        try:
            return set(json.loads(listing.read_bytes())["files"].keys())
        except (OSError, ValueError, KeyError, TypeError, AttributeError):  # none, or in a format that is new to us
            return None

    def _record(self, kind: str, name: str) -> Path:
        return self.root.parents[1] / kind / self.commit / name
