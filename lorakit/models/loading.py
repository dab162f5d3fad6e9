"""Opens a base model: its config, its tokenizer, its end tokens and its weights."""

import json
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from lorakit.config import EngineOptions, Source
from lorakit.errors import ModelError, OptionError, first_line
from lorakit.hub import Repository
from lorakit.kernels.choice import choose_backend
from lorakit.models.checkpoint import Checkpoint
from lorakit.models.decoder import EMBEDDING_KEY, Decoder
from lorakit.models.spec import ModelSpec, spec_from_config


@dataclass(frozen=True)
class Model:
    name: str
    decoder: Decoder
    tokenizer: PreTrainedTokenizerBase
    end_tokens: frozenset[int]


def load_model(source: Source, options: EngineOptions) -> Model:
    """The cheap checks come first, so that a model which cannot run is refused before its download."""
    repository = Repository(source, ModelError, options.revision)
    config, spec = _read_config(repository)
    if (options.max_model_len or 0) > spec.context_length:
        raise OptionError(
            f"max_model_len is {options.max_model_len}, but the model's context is {spec.context_length} tokens."
        )
    tokenizer = _read_tokenizer(repository, config)
    end_tokens = _end_tokens(repository, config, tokenizer)
    checkpoint = Checkpoint(repository)
    backend = choose_backend(options, checkpoint.dtype(EMBEDDING_KEY))
    return Model(repository.name, Decoder(spec, checkpoint, backend), tokenizer, end_tokens)


def _read_config(repository: Repository) -> tuple[Any, ModelSpec]:
    path = repository.file("config.json")
    if path is None:
        if repository.file("adapter_config.json"):
            raise ModelError(f"{repository.name} is an adapter. Give it as one, and leave the model out.")
        raise ModelError(f"{repository.name} has no config.json, so it is not a transformers model.")
    try:
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        return config, spec_from_config(config)
    except ModelError as error:
        raise ModelError(f"{repository.name} cannot run: {error}") from None
    except Exception as error:  # transformers raises many kinds for a config that it dislikes
        raise ModelError(f"{path} cannot be used: {first_line(error)}.") from error


def _read_tokenizer(repository: Repository, config: Any) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            repository.location, revision=repository.revision, config=config, trust_remote_code=False
        )
    except Exception as error:
        raise ModelError(f"The tokenizer of {repository.name} cannot be loaded: {first_line(error)}.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes when the files are missing
        raise ModelError(f"{repository.name} has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


def _end_tokens(repository: Repository, config: Any, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    stated = None
    if path := repository.file("generation_config.json"):
        try:
            stated = json.loads(path.read_bytes()).get("eos_token_id")
        except (OSError, ValueError, AttributeError) as error:
            raise ModelError(f"{path} cannot be read as a JSON object ({first_line(error)}).") from None
    for ids in (stated, config.eos_token_id, tokenizer.eos_token_id):
        if ids is not None:
            return frozenset(ids if isinstance(ids, list) else [ids])
    return frozenset()
