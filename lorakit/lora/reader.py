"""Makes a version of an adapter from a source: checked, packed, and able to come back after an eviction."""

import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from lorakit.backends.protocol import Backend, PackedAdapter
from lorakit.base.errors import AdapterError, Detail, first_line, warn
from lorakit.lora.base import Base, is_another_model
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import Tensors, read_tensors
from lorakit.lora.memory import AdapterMemory, Weights
from lorakit.lora.source import AdapterSource, blaming
from lorakit.lora.updates import AdapterContent, build_content
from lorakit.text.loading import TokenizerReader
from lorakit.text.tokenizer import ChatTokenizer


@dataclass(frozen=True, eq=False)
class AdapterVersion:
    weights: Weights
    chat_tokenizer: ChatTokenizer
    vocabulary_size: int
    invocation: tuple[int, ...]  # of an activated LoRA
    kinds: tuple[str, ...]  # beyond plain LoRA


@dataclass(frozen=True)
class VersionReader:
    backend: Backend
    base: Base
    chat_tokenizers: TokenizerReader
    memory: AdapterMemory
    evicts_named: bool  # those loaded by name count towards the bound only if the user set one
    allow_unknown_fields: bool
    known: weakref.WeakValueDictionary[tuple[bytes, Path | None], Weights]

    def read(self, name: str, source: AdapterSource, from_directory: bool, request_id: str | None) -> AdapterVersion:
        config, tensors = source.config(self.allow_unknown_fields), source.tensors()
        with blaming(source.weights_path or source.label):
            content = build_content(tensors, config, self.base)
        chat_tokenizer = self.chat_tokenizers.read(source.repository, content.vocabulary_size)
        if is_another_model(self.base.hub_id, config.base_name):
            warn(f"{source.label} names the base {config.base_name}. Its shapes fit {self.base.name}, so it is loaded.")
        packed, digest = _pack_and_hash(self.backend, content)
        key = digest, source.weights_path if from_directory else None
        weights = self.known.get(key)
        if weights is None:
            again = source.tensors if from_directory else _PrivateCopy(tensors) if self.evicts_named else None
            reload = partial(_repack, self.backend, self.base, again, config, digest) if again else None
            weights = Weights(name, digest, packed.nbytes, reload, sees_images=content.sees_images)
            self.memory.require_room({weights})
            weights = self.known.setdefault(key, weights)
        self.memory.offer(weights, packed, request_id)
        return AdapterVersion(weights, chat_tokenizer, content.vocabulary_size, config.invocation, content.kinds)


def _repack(
    backend: Backend, base: Base, read: Callable[[], Tensors], config: AdapterConfig, digest: bytes
) -> PackedAdapter:
    packed, found = _pack_and_hash(backend, build_content(read(), config, base))
    if found != digest:
        raise AdapterError("Its file has changed since the request was made. Send the request again.")
    return packed


def _pack_and_hash(backend: Backend, content: AdapterContent) -> tuple[PackedAdapter, bytes]:
    """Side by side, since both release the GIL and a request may be waiting."""
    with ThreadPoolExecutor(1) as helper:
        digest = helper.submit(content.digest)
        return backend.pack_adapter(content.updates), digest.result()


class _PrivateCopy:
    """A loaded adapter must keep serving when its files go, and a live model has none."""

    def __init__(self, tensors: Tensors) -> None:
        try:
            with tempfile.NamedTemporaryFile(prefix="lorakit-", suffix=".safetensors", delete=False) as file:
                self._path = Path(file.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            save_file({key: tensor.clone() for key, tensor in tensors.items()}, self._path)  # tied ones apart
        except (OSError, SafetensorError) as error:
            raise AdapterError(
                "adapter_memory needs room in TMPDIR for a copy of the adapter: ", Detail(first_line(error)), "."
            ) from None

    def __call__(self) -> Tensors:
        return read_tensors(self._path)
