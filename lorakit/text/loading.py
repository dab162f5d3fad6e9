"""Reads the tokenizer, chat template and end tokens of a model, or of an adapter that has its own."""

import hashlib
import json
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lorakit.base.errors import AdapterError, ModelError, first_line
from lorakit.base.files import read_bytes, read_json
from lorakit.base.hub import Repository
from lorakit.text.sandbox import Sandbox
from lorakit.text.tokenizer import ChatTokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TEXT_FILES = (
    *TOKENIZER_FILES,
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json"),
)
_MAX_TOKENIZER_BYTES = 256 * 2**20
_PROBE = "  A probe: 12345 naïve 日本語\n"


def load_chat_tokenizer(repository: Repository, config: Any) -> ChatTokenizer:
    """A base model's. `config` is the whole model's, with any vision tower."""
    tokenizer, text_config = _read_tokenizer(repository, config), config.get_text_config()
    loaded = ChatTokenizer(tokenizer, None, _end_tokens(repository, text_config, tokenizer))
    if text_config is config:
        return loaded
    # The processor's template is the one that knows images. The tokenizer's may be another, or missing.
    loaded = replace(loaded, has_images=True, unused_template=tokenizer.chat_template)
    tokenizer.chat_template = _processor_template(repository) or tokenizer.chat_template
    return loaded


def token_set(ids: object) -> frozenset[int] | None:
    """From a config's eos_token_id, or None if that names no token."""
    listed = ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in listed if isinstance(token, int)) or None


class TokenizerReader:
    """A trainer saves the base's tokenizer into every checkpoint, so each distinct one is loaded once."""

    def __init__(self, base: ChatTokenizer, model_config: Any) -> None:
        self._base = base
        self._model_config = model_config
        self._sandbox = Sandbox()
        self._tokenizers: weakref.WeakValueDictionary[bytes, PreTrainedTokenizerBase] = weakref.WeakValueDictionary()

    def read(self, repository: Repository | None, vocabulary_size: int) -> ChatTokenizer:
        if repository is None:
            return self._base
        settings_path = repository.file("tokenizer_config.json")
        settings = read_json(settings_path) if settings_path else {}
        chat_tokenizer, template = self._base, saved_template(repository, settings)
        # A trainer saves a copy of the base's.
        if template and template not in (self._base_template(), chat_tokenizer.unused_template):
            chat_tokenizer = replace(chat_tokenizer, template=template, sandbox=self._sandbox)
        if settings_path and (path := next(filter(None, map(repository.file, TOKENIZER_FILES)), None)):
            tokenizer = self._tokenizer(repository, settings_path, path)
            if len(tokenizer) > max(vocabulary_size, len(self._base.tokenizer)):
                raise AdapterError(
                    f"{path} has {len(tokenizer)} tokens, but the adapter has rows for only {vocabulary_size}. "
                    "Save it with save_embedding_layers=True."
                )
            template = chat_tokenizer.template or (None if tokenizer.chat_template else self._base_template())
            chat_tokenizer = replace(chat_tokenizer, tokenizer=tokenizer, template=template)
        return replace(chat_tokenizer, end_tokens=self._end_tokens(repository, chat_tokenizer.tokenizer))

    def _base_template(self) -> str | None:
        stated: str | dict[str, str] | None = self._base.tokenizer.chat_template
        return stated.get("default") if isinstance(stated, dict) else stated

    def _end_tokens(self, repository: Repository, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
        path = repository.file("generation_config.json")
        if stated := path and token_set(read_json(path).get("eos_token_id")):
            return stated
        is_new = tokenizer.eos_token_id != self._base.tokenizer.eos_token_id
        return self._base.end_tokens | ((is_new and token_set(tokenizer.eos_token_id)) or frozenset())

    def _tokenizer(self, repository: Repository, settings_path: Path, path: Path) -> PreTrainedTokenizerBase:
        added = repository.file("added_tokens.json")
        content = (read_bytes(each, _MAX_TOKENIZER_BYTES) for each in (settings_path, path, added) if each)
        digest = hashlib.sha256(b"\0".join(content)).digest()
        if (known := self._tokenizers.get(digest)) is not None:
            return known
        try:
            tokenizer: PreTrainedTokenizerBase = repository.open_as(AutoTokenizer, config=self._model_config)
            tokenizer.chat_template = None  # adapters that share this tokenizer may differ in that
            is_the_bases = _behaviour(tokenizer) == _behaviour(self._base.tokenizer)
        except Exception as error:
            raise AdapterError(f"{path} cannot be loaded: {first_line(error)}. Save it again, or remove it.") from error
        return self._tokenizers.setdefault(digest, self._base.tokenizer if is_the_bases else tokenizer)


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> object:
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return tokenizer.get_vocab(), special, tokenizer.bos_token, tokenizer.eos_token, tokenizer.encode(_PROBE)


def saved_template(repository: Repository, settings: dict[str, Any]) -> str | None:
    if path := repository.file("chat_template.jinja"):
        try:
            return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError:
            raise AdapterError(f"{path} is not UTF-8 text. Save it as that.") from None
    path = repository.file("chat_template.json")  # where a processor used to keep its own
    stated = (read_json(path) if path else settings).get("chat_template")
    if isinstance(stated, list):
        stated = next(
            (each.get("template") for each in stated if isinstance(each, dict) and each.get("name") == "default"), None
        )
    return stated if isinstance(stated, str) else None


def _read_tokenizer(repository: Repository, config: Any) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = repository.open_as(AutoTokenizer, config=config)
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
    candidates = stated, getattr(config, "eos_token_id", None), tokenizer.eos_token_id
    return next(filter(None, map(token_set, candidates)), frozenset())


def _processor_template(repository: Repository) -> str | None:
    try:
        path = repository.file("processor_config.json")
        return (read_json(path).get("chat_template") if path else None) or saved_template(repository, {})
    except AdapterError as error:
        raise ModelError(str(error)) from None
