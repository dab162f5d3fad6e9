"""From the arguments of a call to checked sequences. Runs on the caller's thread, never during a step."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.checks import Checker
from lorakit.engine.sequence import Sequence
from lorakit.engine.text import TextStream
from lorakit.errors import LorakitError, RequestError
from lorakit.lora.registry import AdapterRegistry, AdapterVersion
from lorakit.models.chat import render_chat
from lorakit.request import DefaultLimit, Request, Sampling

# Enough of a prompt's end to hold its last whole character.
_CONTEXT_TOKENS = 4

_check = Checker(RequestError)


@dataclass(frozen=True)
class Intake:
    tokenizer: PreTrainedTokenizerBase
    registry: AdapterRegistry
    end_tokens: frozenset[int]
    vocabulary_size: int
    context_length: int
    pool_tokens: int

    def prepare(self, prompt: object, settings: Mapping[str, Any], chat: bool) -> tuple[list[Sequence], bool]:
        """The sequences, and whether they are a batch. Nothing is submitted if any item is bad."""
        items = _batch_items(prompt, chat)
        versions: dict[str, AdapterVersion] = {}  # so that a swap cannot fall between two items
        if items is None:
            return [self._sequence(prompt, settings, chat, versions)], False
        sequences = []
        for index, item in enumerate(items):
            try:
                sequences.append(self._sequence(item, settings, chat, versions))
            except LorakitError as error:
                raise type(error)(f"Item {index} of the batch: {error}") from None
        return sequences, True

    def _sequence(
        self, prompt: object, shared: Mapping[str, Any], chat: bool, versions: dict[str, AdapterVersion]
    ) -> Sequence:
        settings = dict(shared)
        if isinstance(prompt, Request):
            prompt, settings = prompt.prompt, settings | prompt.settings
        name = settings.pop("adapter", None)
        system = settings.pop("system", None) if chat else None
        sampling = Sampling.parse(settings)
        if chat:  # the template writes the special tokens itself
            tokens = self._encode(render_chat(self.tokenizer, prompt, system), add_special_tokens=False)
        else:
            tokens = self._tokens_of(prompt)
        max_tokens = self._answer_limit(len(tokens), sampling.max_tokens)
        self._check_vocabulary("The prompt", tokens)
        self._check_vocabulary("logit_bias", list(sampling.logit_bias))
        started = time.perf_counter()
        if name is not None and _check.text("adapter", name) not in versions:
            versions[name] = self.registry.resolve(name)
        decode = partial(_decode, self.tokenizer)
        return Sequence(
            tokens=tokens,
            prompt_length=len(tokens),
            max_tokens=max_tokens,
            end_tokens=frozenset() if sampling.ignore_eos else self.end_tokens,
            sampling=sampling,
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
            adapter_name=name,
            adapter=None if name is None else versions[name],
            adapter_load_seconds=time.perf_counter() - started if name else 0.0,
            text=TextStream(decode, sampling.stop, [] if chat else tokens[-_CONTEXT_TOKENS:]),
        )

    def _tokens_of(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True) if prompt else []
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple):
            raise _check.refuse("A prompt", "a string or a list of token ids", prompt)
        if any(isinstance(item, Mapping) for item in ids[:1]):
            raise RequestError("generate takes text or token ids. For a list of messages, call chat.")
        if all(type(token) is int for token in ids):
            return list(ids)
        return [_check.whole("A token id", token, 0) for token in ids]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        text = _check.text("The prompt", text)
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return tokens

    def _check_vocabulary(self, name: str, ids: list[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocabulary_size:
                expected = f"in the model's vocabulary, from 0 to {self.vocabulary_size - 1}"
                raise _check.refuse(f"{name}'s token ids", expected, token)

    def _answer_limit(self, prompt_length: int, wanted: int | None) -> int:
        if prompt_length == 0:
            raise RequestError("The prompt is empty. Give some text, token ids, or at least one request.")
        room = min(self.context_length, self.pool_tokens) - prompt_length
        chosen = wanted is not None and not isinstance(wanted, DefaultLimit)
        needed = wanted if wanted is not None and chosen else 1
        if needed <= room:
            return room if wanted is None else min(wanted, room)
        limit = f"the context holds {self.context_length}"
        if self.pool_tokens < self.context_length:
            limit = f"the K/V pool holds {self.pool_tokens} (kv_cache_tokens)"
        answer = f"max_tokens={wanted}" if chosen else "one token of answer"
        cure = f"Shorten the prompt, or set max_tokens to {room} or less." if room > 0 else "Shorten the prompt."
        raise RequestError(
            f"A prompt of {prompt_length} tokens and {answer} need {prompt_length + needed} tokens, but {limit}. {cure}"
        )


def _batch_items(prompt: object, chat: bool) -> list[object] | None:
    """The items if `prompt` is a batch, and None if it is one prompt."""
    if not isinstance(prompt, list | tuple) or not prompt:
        return None
    if not chat:
        first = prompt[0]
        is_batch = isinstance(first, str | Request | list | tuple) or getattr(first, "ndim", 0) > 0
        return list(prompt) if is_batch else None
    if any(isinstance(item, str) for item in prompt):
        raise RequestError(
            "A list of strings is ambiguous: it could be a batch or one conversation. For a batch, wrap "
            "each in Request(...). For a conversation, give messages with a role and a content."
        )
    return None if isinstance(prompt[0], Mapping) else list(prompt)


def _decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
