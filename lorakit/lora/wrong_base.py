"""Notices an adapter on a model that has the right shapes, but is not the one that it was trained on."""

import re
from functools import lru_cache
from pathlib import Path

from lorakit.base.errors import AdapterError, LorakitWarning
from lorakit.base.hub import ModelIdentity, hub_id_of
from lorakit.lora import quantization
from lorakit.lora.base import plain_name
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import FileStamp, Tensors, read_corners, stamp
from lorakit.lora.fingerprint import is_within_rounding
from lorakit.lora.quantization import FULL, MXFP4, NF4, NF4_AS_UNSLOTH, NF4_KINDS, NF4_WITH_EXPERTS, UNKNOWN

_PRECISION_SUFFIX = re.compile(r"-(fp16|bf16)\b.*$")


class WrongBaseWarning(LorakitWarning):
    """An adapter runs on another model than the one that it was trained on."""


def describe_wrong_base(config: AdapterConfig, served: ModelIdentity) -> str | None:
    """A sentence on how the served model differs from the adapter's base, or None if nothing shows that it does.

    Weights decide where both models are on this machine, and names otherwise. Nothing is downloaded.
    """
    trained = ModelIdentity.of(config.base_name, config.base_revision) if config.base_name else None
    other_model = _describe_other_model(config, trained, served) if trained else None
    other_rounding = _describe_other_rounding(config, trained, served)
    return " ".join(filter(None, [other_model, other_rounding])) or None


def _describe_other_rounding(config: AdapterConfig, trained: ModelIdentity | None, served: ModelIdentity) -> str | None:
    """PEFT does not record a base that was quantised as it loaded, so a full base's name proves nothing."""
    in_named_files = quantization.name_of_files(trained) if trained else None
    in_served_files = quantization.name_of_files(served)
    wanted = in_named_files or config.base_quantization
    given = in_served_files or (served.quantize if served.quantize in NF4_KINDS else FULL)
    if not quantization.is_rounded_otherwise_by_unsloth(served):
        wanted = NF4 if wanted == NF4_AS_UNSLOTH else wanted
        given = NF4 if given == NF4_AS_UNSLOTH else given
    if {wanted or FULL, given} <= {FULL, MXFP4}:
        return None  # gpt-oss is trained on its MXFP4 weights widened, which loses nothing
    if wanted == NF4 and given == NF4_WITH_EXPERTS:
        return None  # which of them it needs depends on the version of transformers, and nothing records that
    if wanted is None:
        if trained is None or in_served_files is None or not (trained.folder or _has_owner(trained.hub_id)):
            return None
        return (
            f"It names the full model {trained.name} as its base, and {served.name} is quantised. "
            "That is right only if it was trained on the same quantised weights."
        )
    if wanted == given or (UNKNOWN in (wanted, given) and in_served_files and wanted != FULL):
        return None
    if wanted == FULL:
        return f"It was trained on the full weights, and the engine's base is quantised ({given})."
    if trained and in_named_files:
        cure = "Open the engine on that base"
        if wanted in NF4_KINDS:
            cure += f", or on its full model with quantize={wanted!r} (--quantize {wanted})"
        return f"It was trained on {trained.name}, which is quantised, not on {served.name}. {cure}."
    difference = f"It was trained on a quantised base ({wanted}), and the engine's is {given}."
    if wanted in NF4_KINDS:
        return f"{difference} Open the engine on the full model with quantize={wanted!r} (--quantize {wanted})."
    return (
        f"{difference} Save that base with save_pretrained before it has an adapter, and open the engine on "
        "the folder. Or train on NF4 with bnb_4bit_use_double_quant=True, and give quantize='nf4'."
    )


def _describe_other_model(config: AdapterConfig, trained: ModelIdentity, served: ModelIdentity) -> str | None:
    is_same_id = trained.hub_id is not None and trained.hub_id == served.hub_id
    if is_same_id and not config.base_revision:
        return None

    is_rounded_alike = quantization.name_of_files(trained) == quantization.name_of_files(served)
    same_weights = _have_same_weights(trained.folder, served.folder, is_rounded_alike)
    if same_weights:
        return None
    if is_same_id:
        return _describe_revision(trained, served)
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


def _model_name(source: str) -> str:
    name = Path(source).name.lower()
    return _PRECISION_SUFFIX.sub("", quantization.SUFFIX.sub("", name))


def _spellings(model: ModelIdentity) -> set[str]:
    """The names that a mirror or a downloaded copy of it would have."""
    source = model.hub_id or str(model.folder or model.name)
    name = _model_name(source)
    spellings = {name, name.removeprefix("meta-")}
    if model.hub_id:
        owner = model.hub_id.partition("/")[0].lower()
        spellings |= {f"{owner}{separator}{name}" for separator in ("-", "--", "_", "__")}
    return spellings


def _have_same_weights(first: Path | None, second: Path | None, is_rounded_alike: bool) -> bool | None:
    """Judged by a corner of each tensor, which merging or further training would change. None if it cannot be told."""
    if first is None or second is None:
        return None
    if first == second:
        return True
    return _have_same_corners(_weight_files(first), _weight_files(second), is_rounded_alike)


# With their stamps, so that a model which is saved again is compared again.
_WeightFiles = tuple[tuple[Path, FileStamp | None], ...]


def _weight_files(folder: Path) -> _WeightFiles:
    try:
        paths = [path for path in folder.glob("model*.safetensors") if path.is_file()]
    except OSError:
        return ()
    return tuple((path, stamp(path)) for path in sorted(paths))


@lru_cache(maxsize=64)  # the adapters of a folder mostly name one base
def _have_same_corners(first: _WeightFiles, second: _WeightFiles, is_rounded_alike: bool) -> bool | None:
    if not first or not second:
        return None
    try:
        ours = _corners(first)
        theirs = _corners(second)
    except AdapterError:
        return None
    shared = ours.keys() & theirs.keys()
    if not is_rounded_alike:
        shared = {key for key in shared if _is_never_quantised(key)}
    if not shared:
        return None
    # A copy that was saved in bfloat16 or float16 is still the same model.
    return all(is_within_rounding(ours[key], theirs[key]) for key in shared)


def _is_never_quantised(key: str) -> bool:
    """Nor rescaled, as AWQ does with norms."""
    return key.endswith(("embed_tokens.weight", "wte.weight", "embed_in.weight"))


def _corners(files: _WeightFiles) -> Tensors:
    return {plain_name(key): corner for path, _ in files for key, corner in read_corners(path).items()}
