"""The files of a model or an adapter, from a folder or from the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from lorakit.base.checks import as_path
from lorakit.base.errors import Detail, LorakitError, first_line, suggestion

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*(@\w[\w./-]*)?")


def is_path(source: str | os.PathLike[str]) -> bool:
    """A mistyped path must never be sent to the hub, so anything that looks like a path is one."""
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        return True
    first_part = source.partition("/")[0]
    return source.startswith("adapters/") or os.path.lexists(source) or os.path.isdir(first_part)  # noqa: PTH112


def hub_id_of(source: str | os.PathLike[str]) -> str | None:
    """The id that a source has on the hub, which a folder in the hub's cache tells too."""
    if not is_path(source):
        return "/".join(str(source).partition("@")[0].split("/")[:2])
    cached = re.search(r"models--([^/]+)/snapshots/", os.fspath(source))
    return cached[1].replace("--", "/") if cached else None


def label_of(source: str | os.PathLike[str]) -> Detail:
    """A source as a part of a message. Of a path, a server's clients see only the last part."""
    text = os.fspath(source)
    return Detail(text, public=f".../{Path(text).name}" if is_path(source) else text)


class Repository:
    """A folder, or "owner/name[/subfolder][@revision]". Failures are raised as `error`."""

    def __init__(
        self, source: object, error: type[LorakitError], revision: str | None = None, subfolder: str | None = None
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise error(f"Expected a folder or a hub id, not a value of type {type(source).__name__}.")
        if not os.fspath(source):
            raise error("Expected a folder or a hub id, not an empty string.")
        self.name: str = os.fspath(source)
        self.label = label_of(source)
        self.revision = revision
        self._error = error
        self._pinned = False
        self.folder = self._find_folder() if is_path(source) else None
        path, _, inline_revision = self.name.partition("@")
        self._id = "/".join(path.split("/")[:2])
        self.subfolder = "" if self.folder else "/".join(map(str, filter(None, [*path.split("/")[2:], subfolder])))
        if not self.folder:
            self.revision = revision or inline_revision or None

    @property
    def location(self) -> str:
        """What `from_pretrained` takes."""
        return str(self.folder or self._id)

    def file(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if there is none of that name."""
        if self.folder is None:
            return self._download(f"{self.subfolder}/{name}".lstrip("/"))
        return self.folder / name if os.path.isfile(self.folder / name) else None  # noqa: PTH113

    def open_as(self, kind: Any, **options: Any) -> Any:
        """What a class of transformers makes of these files. No code of theirs is run."""
        where = {"revision": self.revision, "subfolder": self.subfolder}
        return kind.from_pretrained(self.location, **where, trust_remote_code=False, **options)

    def _find_folder(self) -> Path:
        folder = as_path(self.name)
        if self.revision is not None:
            raise self._error("revision applies to a hub id, but ", self.label, " is a path.")
        try:
            if folder.is_dir():
                return folder
            if folder.exists():
                raise self._error(self.label, " is a file. Give the folder that holds it.")
            siblings = [entry.name for entry in folder.parent.iterdir()] if folder.parent.is_dir() else []
        except OSError as error:
            raise self._error(self.label, f" cannot be opened: {first_line(error)}.") from None
        raise self._error("The folder ", self.label, " does not exist.", Detail(suggestion(folder.name, siblings), public=""))

    def _download(self, name: str) -> Path | None:
        if self._pinned and self._known_to_lack(name):
            return None
        try:
            path = Path(huggingface_hub.hf_hub_download(self._id, name, revision=self.revision))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # its HTTP client's errors come through as they are
            if self._pinned and _means_absent(error):
                return None
            raise self._error(
                f"{self.name!r} is not a folder here, and as a hub id it failed: ", _explain(error), "."
            ) from error
        # Later files must be from the same commit, even if the branch moves meanwhile.
        self.revision, self._pinned = path.parents[name.count("/")].name, True
        return path

    def _known_to_lack(self, name: str) -> bool:
        found = huggingface_hub.try_to_load_from_cache(self._id, name, revision=self.revision)
        return found is not None and not isinstance(found, str)


def _means_absent(error: Exception) -> bool:
    """A mirror may answer with a bare 404. And a user who has turned the hub off has only what is in the cache."""
    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
    is_offline = isinstance(error.__cause__, hub_errors.OfflineModeIsEnabled)
    return isinstance(error, hub_errors.LocalEntryNotFoundError) and (status == 404 or is_offline)


def _explain(error: Exception) -> str | Detail:
    if isinstance(error, hub_errors.GatedRepoError):
        return "the repository is gated. Accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return "there is no such repository. If it is private, run `hf auth login`"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        what = "it is not in the local cache, and the hub did not give it"
        return Detail(f"{what} ({first_line(error.__cause__ or error)})", public=what)
    return Detail(first_line(error))
