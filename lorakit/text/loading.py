"""Reads the tokenizer, chat template and end tokens of a model or an adapter."""

import hashlib
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lorakit.base.errors import AdapterError, Detail, ModelError, first_line
from lorakit.base.files import read_bytes
from lorakit.base.hub import Repository, read_fields
from lorakit.base.hub_cache import GENERATION_FILE, VOCABULARY_FILES
from lorakit.text.decoding import special_tokens
from lorakit.text.sandbox import Sandbox
from lorakit.text.template_files import TEMPLATE_FILES, normalize_templates, read_templates
from lorakit.text.tokenizer import ChatTokenizer, Templates

_SETTINGS_FILE = "tokenizer_config.json"
TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json", _SETTINGS_FILE)
# Every file of an adapter that is read here, and so can change its answers.
TEXT_FILES = (*TOKENIZER_FILES, *TEMPLATE_FILES, GENERATION_FILE)

MOST_TEXT_FILE_BYTES = 256 * 2**20
_SAMPLE_TEXT = "  A probe: 12345 naïve 日本語\n"


def load_chat_tokenizer(repository: Repository, config: Any) -> ChatTokenizer:
    """A base model's. `config` is the whole model's, with any vision tower."""
    tokenizer = _load_base_tokenizer(repository, config)
    text_config = config.get_text_config()
    is_vision_model = text_config is not config
    try:
        end_tokens = _read_end_tokens(repository)
        processor_template = _read_processor_template(repository) if is_vision_model else None
    except AdapterError as error:
        raise ModelError(*error.args) from None

    end_tokens = end_tokens or _token_set(getattr(text_config, "eos_token_id", None))
    vocabulary_size = getattr(text_config, "vocab_size", len(tokenizer))
    end_tokens |= _own_end_token(tokenizer, vocabulary_size)
    if not is_vision_model:
        return ChatTokenizer(tokenizer, None, end_tokens, model_width=getattr(config, "hidden_size", 0))
    # The processor's template is the one that knows images. The tokenizer's may be another, or missing.
    unused_template = normalize_templates(tokenizer.chat_template)
    tokenizer.chat_template = processor_template or tokenizer.chat_template
    return ChatTokenizer(tokenizer, None, end_tokens, has_images=True, unused_template=unused_template)


class TokenizerReader:
    """Reads what adapters bring. A trainer saves the tokenizer into every checkpoint, so each one is loaded once."""

    def __init__(self, base: ChatTokenizer, model_config: Any) -> None:
        self._base = base
        self._model_config = model_config
        self._sandbox = Sandbox()
        self._by_digest: weakref.WeakValueDictionary[bytes, PreTrainedTokenizerBase] = weakref.WeakValueDictionary()

    def read(self, repository: Repository | None, vocabulary_size: int) -> ChatTokenizer:
        """Whatever the adapter lacks is the base's. `vocabulary_size` counts the tokens that it has rows for."""
        if repository is None:
            return self._base
        # First, since a hub cache that has the tokenizer is taken to be whole.
        end_tokens = _read_end_tokens(repository) or self._base.end_tokens
        base_template = normalize_templates(self._base.tokenizer.chat_template)
        own_template = read_templates(repository, _SETTINGS_FILE)
        # A trainer saves a copy of the base's, which needs no sandbox.
        if own_template in (base_template, self._base.unused_template):
            own_template = None
        template = own_template or base_template

        tokenizer = self._base.tokenizer
        vocabulary_path = find_vocabulary(repository)
        if vocabulary_path:
            tokenizer = self._load_once(repository, vocabulary_path)
            rows = max(vocabulary_size, len(self._base.tokenizer))
            _check_rows(tokenizer, template, rows, vocabulary_path)

        end_tokens |= _own_end_token(tokenizer, vocabulary_size)

        # Most adapters differ in nothing, and then share what is known about the base's template.
        own = self._base
        if tokenizer is not self._base.tokenizer:
            added = special_tokens(tokenizer).items() - special_tokens(self._base.tokenizer).items()
            added_tokens = frozenset(token for token, _ in added)
            own = replace(own, tokenizer=tokenizer, template=template, added_tokens=added_tokens)
        if own_template:
            own = replace(own, template=own_template, sandbox=self._sandbox)
        if end_tokens != own.end_tokens:
            own = replace(own, end_tokens=end_tokens)
        return own

    def _load_once(self, repository: Repository, vocabulary_path: Path) -> PreTrainedTokenizerBase:
        digest = _digest_tokenizer_files(repository)
        known = self._by_digest.get(digest)
        if known is not None:
            return known
        try:
            tokenizer: PreTrainedTokenizerBase = repository.open_as(AutoTokenizer, config=self._model_config)
            tokenizer.chat_template = None  # adapters that share this tokenizer may differ in that
            if _behaviour(tokenizer) == _behaviour(self._base.tokenizer):
                tokenizer = self._base.tokenizer
        except Exception as error:  # each format has a parser of its own, with its own errors
            cause = Detail(_explain_failure(vocabulary_path, error))
            raise AdapterError(
                vocabulary_path, " cannot be loaded: ", cause, ". Save it again, or remove it."
            ) from error
        return self._by_digest.setdefault(digest, tokenizer)


def _load_base_tokenizer(repository: Repository, config: Any) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = repository.open_as(AutoTokenizer, config=config)
    except Exception as error:  # each format has a parser of its own, with its own errors
        cause = Detail(_explain_failure(find_vocabulary(repository), error))
        raise ModelError("The tokenizer of ", repository.label, " cannot be loaded: ", cause, ".") from error
    # When the files are missing, transformers makes a tokenizer of the special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(repository.label, " has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


def find_vocabulary(repository: Repository) -> Path | None:
    if not repository.file(_SETTINGS_FILE):
        return None
    return next(filter(None, map(repository.file, VOCABULARY_FILES)), None)


def _explain_failure(vocabulary_path: Path | None, error: Exception) -> str:
    """transformers takes a damaged SentencePiece file for tiktoken's format, and asks for that package."""
    if vocabulary_path and vocabulary_path.name == "tokenizer.model":
        try:
            SentencePieceProcessor(model_file=str(vocabulary_path))
        except (OSError, RuntimeError):
            return "tokenizer.model is damaged or is not a SentencePiece model, and there is no tokenizer.json"
    return first_line(error)


def _digest_tokenizer_files(repository: Repository) -> bytes:
    digest = hashlib.sha256()
    for name in TOKENIZER_FILES:
        path = repository.file(name)
        content = read_bytes(path, MOST_TEXT_FILE_BYTES) if path else b""
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return digest.digest()


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> object:
    """What must be equal for one tokenizer to stand in for another."""
    sample = tokenizer.encode(_SAMPLE_TEXT)
    return tokenizer.get_vocab(), special_tokens(tokenizer), tokenizer.bos_token, tokenizer.eos_token, sample


def _check_rows(tokenizer: PreTrainedTokenizerBase, template: Templates | None, rows: int, path: Path) -> None:
    """A pad token is often added without resizing the model. That does no harm, since no prompt needs it."""
    if len(tokenizer) <= rows:
        return
    harmless = set()
    for token, added in tokenizer.added_tokens_decoder.items():
        if added.special and added.content not in str(template):
            harmless.add(token)
    harmless -= {tokenizer.bos_token_id, tokenizer.eos_token_id}
    needed = next((token for token in range(rows, len(tokenizer)) if token not in harmless), None)
    if needed is not None:
        raise AdapterError(
            path,
            f" has {len(tokenizer)} tokens, but the adapter has rows for only {rows}, "
            f"and none for {tokenizer.convert_ids_to_tokens(needed)!r}. If the model was resized for it, save the "
            "adapter with save_embedding_layers=True. If not, save a tokenizer without that token.",
        )


def _read_end_tokens(repository: Repository) -> frozenset[int]:
    return _token_set(read_fields(repository, GENERATION_FILE).get("eos_token_id"))


def _own_end_token(tokenizer: PreTrainedTokenizerBase, vocabulary_size: int) -> frozenset[int]:
    """Trainers end each example with this token, and often leave the config naming another."""
    tokens = _token_set(tokenizer.eos_token_id)
    return frozenset(token for token in tokens if token < vocabulary_size)


def _token_set(ids: object) -> frozenset[int]:
    """From a config's eos_token_id, which may be one id, a list or None."""
    listed = ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in listed if isinstance(token, int))


def _read_processor_template(repository: Repository) -> Templates | None:
    stated = read_fields(repository, "processor_config.json").get("chat_template")
    return normalize_templates(stated) or read_templates(repository)
