"""Makes a version of an adapter from a source: checked, packed, and able to come back after an eviction."""

import hashlib
import tempfile
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from lorakit.backends.protocol import Backend, PackedAdapter
from lorakit.base.errors import AdapterError, Detail, first_line
from lorakit.base.files import read_bytes
from lorakit.lora.base import Base
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import Tensors, read_tensors
from lorakit.lora.live.base_changes import BaseChanges
from lorakit.lora.memory import AdapterMemory, Weights
from lorakit.lora.source import AdapterSource, errors_about, text_files
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.lora.tasks.reading import read_capabilities
from lorakit.lora.updates import AdapterContent, build_content
from lorakit.lora.wrong_base import WrongBaseWarning, describe_wrong_base
from lorakit.text.loading import MOST_TEXT_FILE_BYTES, TokenizerReader
from lorakit.text.tokenizer import ChatTokenizer


@dataclass(frozen=True, eq=False)
class AdapterVersion:
    # Of everything that affects an answer: the weights, and the files of its own tokenizer, templates and end tokens.
    # It is the same under any name or path, and in any process.
    digest: bytes
    weights: Weights
    chat_tokenizer: ChatTokenizer
    vocabulary_size: int
    invocation: tuple[int, ...]  # of an activated LoRA
    kinds: tuple[str, ...]  # beyond plain LoRA
    capabilities: Capabilities


@dataclass(frozen=True)
class VersionReader:
    backend: Backend
    base: Base
    base_tokens: int  # how many the base's tokenizer has
    chat_tokenizers: TokenizerReader
    memory: AdapterMemory
    evicts_named: bool  # those loaded by name count towards the bound only if the user set one
    allow_unknown_fields: bool
    # By digest, and by the file that they come back from after an eviction. Versions with equal weights share them.
    known: weakref.WeakValueDictionary[tuple[bytes, Path | None], Weights] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def read(self, name: str, source: AdapterSource, from_directory: bool, request_id: str | None) -> AdapterVersion:
        config = source.config(self.allow_unknown_fields)
        read_from_source = partial(source.tensors, self.base.tied_head)
        tensors = source.live.copy_tensors(self._base_changes) if source.live else read_from_source()
        with errors_about(source.weights_path or source.label):
            content = build_content(tensors, config, self.base)
        chat_tokenizer, capabilities, text_digest = self._read_other_files(source, content)
        source.require_unchanged()
        self._warn_of_wrong_base(source, config)

        packed, weights_digest = _pack_and_hash(self.backend, content)
        key = weights_digest, source.weights_path if from_directory else None
        weights = self.known.get(key)
        if weights is None:
            weights = Weights(name, weights_digest, packed.nbytes, reload=None, sees_images=content.sees_images)
            if from_directory or self.evicts_named:
                read_again = read_from_source if from_directory else _PrivateCopy(tensors)
                weights.reload = partial(_repack, self.backend, self.base, read_again, config, weights_digest)
            self.memory.check_limit({weights})
            weights = self.known.setdefault(key, weights)
        self.memory.keep_if_possible(weights, packed, request_id)

        digest = hashlib.sha256(weights_digest + text_digest).digest() if text_digest else weights_digest
        return AdapterVersion(
            digest=digest,
            weights=weights,
            chat_tokenizer=chat_tokenizer,
            vocabulary_size=content.vocabulary_size,
            invocation=config.invocation,
            kinds=content.kinds,
            capabilities=capabilities,
        )

    @cached_property
    def _base_changes(self) -> BaseChanges:
        return BaseChanges(self.base)

    def _read_other_files(
        self, source: AdapterSource, content: AdapterContent
    ) -> tuple[ChatTokenizer, Capabilities, bytes]:
        """With a digest of what they say, which is empty if there are none."""
        vocabulary_size = content.vocabulary_size
        if source.live and source.live.tokenizer is None:
            self._refuse_added_tokens(vocabulary_size)
        with source.text_repository() as repository:
            chat_tokenizer = self.chat_tokenizers.read(repository, vocabulary_size)
            capabilities = read_capabilities(
                source, content, self.base.capabilities, chat_tokenizer.tokenizer, repository
            )
            digest = _digest_of_files(text_files(repository))
        if "generate" not in capabilities.tasks:
            # Its labels, padding or pooling. The head's weights are hashed with the others.
            digest += repr((sorted(capabilities.tasks), capabilities.head, capabilities.pooling)).encode()
        return chat_tokenizer, capabilities, digest

    def _refuse_added_tokens(self, vocabulary_size: int) -> None:
        # A base may have more rows than tokens, so that adding tokens and resizing can even shrink the table.
        is_resized = vocabulary_size != self.base.modules.vocabulary_size
        if is_resized and vocabulary_size > self.base_tokens:
            raise AdapterError(
                f"The live model was resized to {vocabulary_size} tokens, and the base's tokenizer has only "
                f"{self.base_tokens}. Give its own with tokenizer=, or give the Trainer in place of the model."
            )

    def _warn_of_wrong_base(self, source: AdapterSource, config: AdapterConfig) -> None:
        difference = describe_wrong_base(config, self.base.identity)
        if difference:
            consequence = "Its shapes fit, so it is loaded, but it may answer worse than in training."
            warnings.warn(f"{source.label}: {difference} {consequence}", WrongBaseWarning, stacklevel=2)


def _digest_of_files(paths: dict[str, Path]) -> bytes:
    if not paths:
        return b""
    digest = hashlib.sha256()
    for name, path in sorted(paths.items()):
        content = read_bytes(path, MOST_TEXT_FILE_BYTES)
        digest.update(repr((name, len(content))).encode())
        digest.update(content)
    return digest.digest()


def _repack(
    backend: Backend, base: Base, read: Callable[[], Tensors], config: AdapterConfig, digest: bytes
) -> PackedAdapter:
    content = build_content(read(), config, base)
    packed, found = _pack_and_hash(backend, content)
    if found != digest:
        raise AdapterError("Its file has changed since the request was made. Send the request again.")
    return packed


def _pack_and_hash(backend: Backend, content: AdapterContent) -> tuple[PackedAdapter, bytes]:
    """Side by side, since both release the GIL and a request may be waiting."""
    with ThreadPoolExecutor(1) as pool:
        digest = pool.submit(content.digest)
        return backend.pack_adapter(content.updates), digest.result()


class _PrivateCopy:
    """A loaded adapter must keep serving when its files go, and a live model has none."""

    def __init__(self, tensors: Tensors) -> None:
        try:
            with tempfile.NamedTemporaryFile(prefix="lorakit-", suffix=".safetensors", delete=False) as file:
                self._path = Path(file.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            # Cloned, since tied tables share memory, which safetensors refuses.
            save_file({key: tensor.clone() for key, tensor in tensors.items()}, self._path)
        except (OSError, SafetensorError) as error:
            cause = Detail(first_line(error))
            raise AdapterError("adapter_memory needs space in TMPDIR for a copy of the adapter: ", cause, ".") from None

    def __call__(self) -> Tensors:
        return read_tensors(self._path)
