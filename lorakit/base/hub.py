"""The files of a model or an adapter, from a folder or from the Hugging Face hub."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors as hub_errors

from lorakit.base.checks import as_path
from lorakit.base.errors import Detail, LorakitError, first_line, suggestion
from lorakit.base.files import read_json
from lorakit.base.hub_cache import Snapshot

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*(@\w[\w./-]*)?")
_CACHED_FOLDER = re.compile(r"models--([^/]+)/snapshots/")


def is_path(source: str | os.PathLike[str]) -> bool:
    """A mistyped path must never be sent to the hub, so anything that looks like a path is one."""
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        return True
    first_part = source.partition("/")[0]
    return source.startswith("adapters/") or os.path.lexists(source) or os.path.isdir(first_part)  # noqa: PTH112


def hub_id_of(source: str | os.PathLike[str]) -> str | None:
    """The id that a source has on the hub, which a folder in the hub's cache tells too."""
    if not is_path(source):
        return _split(str(source))[0]
    cached = _CACHED_FOLDER.search(os.fspath(source))
    return cached[1].replace("--", "/") if cached else None


def label_of(source: str | os.PathLike[str]) -> Detail:
    """A source as a part of a message. Of a path, a server's clients see only the last part."""
    text = os.fspath(source)
    return Detail(text, public=f".../{Path(text).name}" if is_path(source) else text)


def _split(source: str) -> tuple[str, str, str | None]:
    """The id, the subfolder and the revision of "owner/name[/subfolder][@revision]"."""
    path, _, revision = source.partition("@")
    parts = path.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:]), revision or None


@dataclass(frozen=True)
class ModelIdentity:
    """Which model a name means at this moment. In another working folder, a relative path would mean another."""

    name: str
    hub_id: str | None
    revision: str | None
    folder: Path | None  # where its files are on this machine, if they are
    quantize: str | None = None  # the option that it is loaded with

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> Self:
        """Asks nothing of the hub."""
        if is_path(name):
            path = as_path(name)
            folder = Path(os.path.realpath(path)) if os.path.isdir(path) else None  # noqa: PTH112
            return cls(name, hub_id_of(name), None, folder)
        hub_id, subfolder, inline_revision = _split(name)
        revision = revision or inline_revision
        snapshot = Snapshot.find(hub_id, revision, subfolder)
        return cls(name, hub_id, revision, snapshot.folder if snapshot else None)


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
        self.subfolder = ""
        self.folder: Path | None = None
        self._error = error
        self._snapshot: Snapshot | None = None  # from the first download on
        self._id, inline_subfolder, inline_revision = _split(self.name)
        if is_path(source):
            self.folder = self._find_folder()
        else:
            self.revision = revision or inline_revision
            self.subfolder = f"{inline_subfolder}/{subfolder or ''}".strip("/")

    @property
    def location(self) -> str:
        """What `from_pretrained` takes."""
        return str(self.folder or self._id)

    def file(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if there is none of that name."""
        if self.folder is None:
            return self._download(f"{self.subfolder}/{name}".lstrip("/"))
        path = self.folder / name
        return path if os.path.isfile(path) else None  # noqa: PTH113  (Path's own raises without permission)

    def first_of(self, preferred: str, other: str) -> str | None:
        """The name of the first of these files that it has."""
        try:
            path = self.file(preferred)
        except self._error as error:
            # Until one file has been found, a mirror's bare 404 could mean an absent repository too.
            if not _is_bare_404(error.__cause__) or not self.file(other):
                raise
            path = self.file(preferred)
        if path:
            return preferred
        return other if self.file(other) else None

    def open_as(self, kind: Any, **options: Any) -> Any:
        """What a class of transformers makes of these files. No code of theirs is run."""
        # Otherwise transformers would retry for half a minute, for each file that the repository does not have.
        if self._snapshot and self._hub_is_down:
            options["local_files_only"] = True
        return kind.from_pretrained(
            self.location, revision=self.revision, subfolder=self.subfolder, trust_remote_code=False, **options
        )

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
        hint = Detail(suggestion(folder.name, siblings), public="")
        raise self._error("The folder ", self.label, " does not exist.", hint)

    def _download(self, name: str) -> Path | None:
        if self._is_known_absent(name):
            return None
        try:
            path = Path(huggingface_hub.hf_hub_download(self._id, name, revision=self.revision))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # its HTTP client's errors come through as they are
            return self._after_failure(name, error)
        # Later files must be from the same commit, even if the branch moves meanwhile.
        self._snapshot = Snapshot.holding(path, name, self.subfolder)
        self.revision = self._snapshot.commit
        return path

    def _is_known_absent(self, name: str) -> bool:
        if self._snapshot and self._snapshot.is_absent_on_hub(name):
            return True
        # The rest is weaker evidence, or about a commit that the branch may have left. The hub knows better.
        cached = Snapshot.find(self._id, self.revision, self.subfolder)
        if cached is None or cached.has(name):
            return False
        was_absent = cached.is_absent_on_hub(name) or cached.was_absent_on_mirror(name)
        # A user who has turned the hub off has only what is in the cache.
        seems_absent = was_absent or cached.implies_absent(name) or huggingface_hub.is_offline_mode()
        return seems_absent and self._hub_is_down

    def _after_failure(self, name: str, error: Exception) -> Path | None:
        """A mirror may answer with a bare 404, which means an absent file only in a repository that it has."""
        if self._snapshot and isinstance(error.__cause__, hub_errors.OfflineModeIsEnabled):
            return None
        if self._snapshot and _is_bare_404(error):
            self._snapshot.record_absent_on_mirror(name)
            return None
        what = f"{self.name!r} is not a folder here, and as a hub id it failed: "
        if self._snapshot:
            what = f"{name} of {self.name!r} cannot be fetched: "
        cure = " To use only the files that are cached, set HF_HUB_OFFLINE=1." if self._snapshot else ""
        raise self._error(what, _explain(error), ".", Detail(cure, public="")) from error

    @cached_property
    def _hub_is_down(self) -> bool:
        """Asks once, where a download would retry."""
        if not Snapshot.find(self._id, self.revision, self.subfolder):
            return False  # there is no cache to fall back on
        url = huggingface_hub.hf_hub_url(self._id, "config.json", revision=self.revision)
        try:
            huggingface_hub.get_hf_file_metadata(url)
        except Exception as error:  # as above
            status = _status_of(error)
            return status is None or status == 429 or status >= 500
        return False


def read_fields(repository: Repository | None, name: str) -> dict[str, Any]:
    """The JSON object in one of its files. It is empty if there is no such file."""
    path = repository.file(name) if repository else None
    return read_json(path) if path else {}


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_bare_404(error: BaseException | None) -> bool:
    return isinstance(error, hub_errors.LocalEntryNotFoundError) and _status_of(error.__cause__) == 404


def _explain(error: Exception) -> str | Detail:
    if isinstance(error, hub_errors.GatedRepoError):
        return "the repository is gated. Accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return "there is no such repository. If it is private, run `hf auth login`"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        what = "it is not in the local cache, and the hub did not give it"
        cause = first_line(error.__cause__ or error)
        return Detail(f"{what} ({cause})", public=what)
    return Detail(first_line(error))
