"""Loads a checkpoint into transformers' own layers."""

import copy
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lorakit.backends.choice import reference_backend
from lorakit.backends.protocol import Backend
from lorakit.base.errors import Detail, ModelError, first_line
from lorakit.base.hub import Repository
from lorakit.base.options import EngineOptions
from lorakit.lora.base import plain_name
from lorakit.models import towers
from lorakit.models.checkpoint import Checkpoint, UnfitCheckpointError
from lorakit.models.foreign.decoder import ForeignDecoder
from lorakit.models.formats.in_transformers import load_quantized

_MOST_VALUES_IN_ELEMENT = 8  # 4-bit codes in an int32
_FEW_PARAMETERS = 10**8  # with fewer, loading costs little, and then names the tensor that is missing


def load_foreign(
    repository: Repository, config: Any, checkpoint: Checkpoint, options: EngineOptions, context: int
) -> ForeignDecoder:
    """`config` is the whole model's. Of one with towers, only the text runs."""
    backend = reference_backend(options, checkpoint.main_dtype)
    try:
        with without_transformers_warnings():
            _require_enough_values(repository, config, checkpoint)
            model, report = _load_in_transformers(repository, config, checkpoint, backend)
            _require_tensors(repository, config, set(report["missing_keys"]))
            return ForeignDecoder(model, backend, context)
    except UnfitCheckpointError:
        raise
    except ModelError as error:
        raise ModelError(repository.label, " cannot run: ", first_line(error), ".") from error
    except Exception as error:  # transformers raises many kinds
        cause = Detail(first_line(error))
        raise ModelError(repository.label, " cannot run: it fails in transformers itself (", cause, ").") from error


def _load_in_transformers(repository: Repository, config: Any, checkpoint: Checkpoint, backend: Backend) -> Any:
    """The model, and a report on its keys."""
    model_class = towers.model_class(config)
    options: dict[str, Any] = {"dtype": backend.dtype, "attn_implementation": "eager"}
    if checkpoint.format:
        return load_quantized(model_class, repository, config, checkpoint.format, backend.device, **options)
    return model_class.from_pretrained(
        checkpoint.folder, config=config, output_loading_info=True, trust_remote_code=False, **options
    )


def _require_enough_values(repository: Repository, config: Any, checkpoint: Checkpoint) -> None:
    """transformers allocates all that the config asks for, before it says what the files lack."""
    skeleton = towers.build_skeleton(repository, copy.deepcopy(config))
    language_model = skeleton.get_decoder() if towers.has_towers(config) else skeleton
    wanted = sum(parameter.numel() for parameter in language_model.parameters())
    stored = sum(math.prod(checkpoint.shape_of(key)) for key in checkpoint)
    if wanted > max(_FEW_PARAMETERS, _MOST_VALUES_IN_ELEMENT * stored):
        raise checkpoint.error(f"has a config.json for {wanted:,} parameters, but its files hold {stored:,} values.")


def _require_tensors(repository: Repository, config: Any, missing: set[str]) -> None:
    """transformers gives random values to those that the files lack. Only a tower can do without."""
    if missing and towers.has_towers(config):
        of_towers = towers.tower_modules(repository, config)
        missing = {key for key in missing if plain_name(key).rpartition(".")[0] not in of_towers}
    if missing:
        raise ModelError(f"it lacks the tensor {min(missing)}, so it is damaged or is not a causal language model")


@contextmanager
def without_transformers_warnings() -> Iterator[None]:
    """They are about a classifier's head, which we bring ourselves, or about a way to run that is only being tried."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
