"""Notices an adapter on a model that has the right shapes, but is not the one that it was trained on."""

import re
from functools import lru_cache
from pathlib import Path

import torch

from lorakit.base.errors import AdapterError, LorakitWarning
from lorakit.base.hub import ModelIdentity, hub_id_of
from lorakit.lora.base import plain_name
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import FileStamp, Tensors, read_corners, stamp

_QUANTISED_SUFFIX = re.compile(r"(-unsloth)?-(bnb-)?(\d+bit|int[48]|awq|gptq|fp8)\b.*$")
_PRECISION_SUFFIX = re.compile(r"-(fp16|bf16)\b.*$")
# A copy that was saved in bfloat16 or float16 is still the same model.
_ROUNDING = {"rtol": 2**-7, "atol": 2**-23}


class WrongBaseWarning(LorakitWarning):
    """An adapter runs on another model than the one that it was trained on."""


def describe_wrong_base(config: AdapterConfig, served: ModelIdentity) -> str | None:
    """A sentence on how the served model differs from the adapter's base, or None if nothing shows that it does.

    Weights decide where both models are on this machine, and names otherwise. Nothing is downloaded.
    """
    if not config.base_name:
        return None
    trained = ModelIdentity.of(config.base_name, config.base_revision)
    is_same_id = trained.hub_id is not None and trained.hub_id == served.hub_id
    if is_same_id and not config.base_revision:
        return None

    same_weights = _have_same_weights(trained.folder, served.folder)
    if same_weights:
        return None
    if is_same_id:
        return _describe_revision(trained, served)
    if _is_quantised(trained) and not _is_quantised(served):
        return f"It was trained on {trained.name}, which is quantised, not on {served.name}."
    if same_weights is False:
        return f"It was trained on {trained.name}, not on {served.name}, whose weights differ."
    if _has_owner(trained.hub_id) and _spellings(trained).isdisjoint(_spellings(served)):
        unless = "" if served.hub_id else ", unless that folder is a copy of it"
        return f"It was trained on {trained.name}, not on {served.name}{unless}."
    return None


def is_another_model(served_id: str | None, base_name: str | None) -> bool:
    """Whether an adapter's base name surely means an unrelated model. A path, a mirror or a copy does not."""
    trained_id = hub_id_of(base_name) if base_name else None
    if not served_id or not trained_id or not _has_owner(trained_id):
        return False
    shorter, longer = sorted(map(_model_name, (served_id, trained_id)), key=len)
    return not longer.endswith(shorter)


def _describe_revision(trained: ModelIdentity, served: ModelIdentity) -> str | None:
    wanted = trained.revision or "main"
    loaded = served.revision or "main"
    commit = served.folder.name if served.folder else ""
    if wanted == loaded or commit.startswith(wanted):
        return None
    return f"It was trained on revision {wanted} of {trained.name}, not on {loaded}."


def _has_owner(hub_id: str | None) -> bool:
    """A bare word may as well be a folder on the machine that trained the adapter."""
    return hub_id is not None and "/" in hub_id


def _is_quantised(model: ModelIdentity) -> bool:
    return _QUANTISED_SUFFIX.search(Path(model.hub_id or model.name).name.lower()) is not None


def _model_name(source: str) -> str:
    name = Path(source).name.lower()
    return _PRECISION_SUFFIX.sub("", _QUANTISED_SUFFIX.sub("", name))


def _spellings(model: ModelIdentity) -> set[str]:
    """The names that a mirror or a downloaded copy of it would have."""
    source = model.hub_id or str(model.folder or model.name)
    name = _model_name(source)
    spellings = {name, name.removeprefix("meta-")}
    if model.hub_id:
        owner = model.hub_id.partition("/")[0].lower()
        spellings |= {f"{owner}{separator}{name}" for separator in ("-", "--", "_", "__")}
    return spellings


def _have_same_weights(first: Path | None, second: Path | None) -> bool | None:
    """Judged by a corner of each tensor, which merging or further training would change. None if it cannot be told."""
    if first is None or second is None:
        return None
    if first == second:
        return True
    return _have_same_corners(_weight_files(first), _weight_files(second))


# With their stamps, so that a model which is saved again is compared again.
_WeightFiles = tuple[tuple[Path, FileStamp | None], ...]


def _weight_files(folder: Path) -> _WeightFiles:
    try:
        paths = [path for path in folder.glob("model*.safetensors") if path.is_file()]
    except OSError:
        return ()
    return tuple((path, stamp(path)) for path in sorted(paths))


@lru_cache(maxsize=64)  # the adapters of a folder mostly name one base
def _have_same_corners(first: _WeightFiles, second: _WeightFiles) -> bool | None:
    if not first or not second:
        return None
    try:
        ours = _corners(first)
        theirs = _corners(second)
    except AdapterError:
        return None
    shared = ours.keys() & theirs.keys()
    if not shared:
        return None
    return all(_are_close(ours[key], theirs[key]) for key in shared)


def _corners(files: _WeightFiles) -> Tensors:
    return {plain_name(key): corner for path, _ in files for key, corner in read_corners(path).items()}


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, equal_nan=True, **_ROUNDING)
