"""From the arguments of a call to checked sequences. Runs on the caller's thread, never during a step."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.checks import Checker
from lorakit.engine.binding import Binder, Binding
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.images.prompt import PromptImage
from lorakit.engine.items import Item, parse_item, split_batch
from lorakit.engine.room import Room
from lorakit.engine.sequence import Sequence
from lorakit.engine.structure.grammar import Lexicons
from lorakit.engine.structure.shaping import shape_answer
from lorakit.errors import LorakitError, RequestError
from lorakit.lora.language import Language
from lorakit.lora.registry import AdapterRegistry
from lorakit.models.chat import render_chat
from lorakit.models.messages import Conversation

_check = Checker(RequestError)


@dataclass(frozen=True)
class Intake:
    registry: AdapterRegistry
    base: Binding
    given_as_model: str | None  # the name of an adapter that was given in the model's place
    room: Room
    placer: ImagePlacer | None
    lexicons: Lexicons = field(default_factory=Lexicons)

    @property
    def default_adapter(self) -> str | None:
        return self.given_as_model if self.given_as_model in self.registry.entries else None

    def language_of(self, adapter: object) -> Language:
        """Reads the adapter if need be."""
        return Binder(self.registry, self.base).bind(adapter, None).language

    def render(self, messages: object, settings: Mapping[str, Any]) -> str:
        item = self._parse(messages, settings, chat=True)
        assert isinstance(item.prompt, Conversation)
        return render_chat(self.language_of(item.adapter), item.prompt, item.offer)

    def prepare(self, prompt: object, settings: Mapping[str, Any], chat: bool) -> tuple[list[Sequence], bool]:
        """The sequences, and whether they are a batch. Nothing is submitted if any item is bad."""
        prompts, binder = split_batch(prompt, chat), Binder(self.registry, self.base)
        if prompts is None:
            return [self._sequence(self._parse(prompt, settings, chat), binder)], False
        sequences = []
        for index, each in enumerate(prompts):
            try:
                sequences.append(self._sequence(self._parse(each, settings, chat), binder))
            except LorakitError as error:
                raise type(error)(f"Item {index} of the batch: {error}") from None
        return sequences, True

    def _parse(self, prompt: object, settings: Mapping[str, Any], chat: bool) -> Item:
        item = parse_item(prompt, {"adapter": self.default_adapter, **settings}, chat)
        if item.images and self.placer is None:
            raise RequestError("This model takes only text. For images, load one such as SmolVLM-256M-Instruct.")
        return item

    def _sequence(self, item: Item, binder: Binder) -> Sequence:
        request_id, started = secrets.token_hex(12), time.perf_counter()
        binding = binder.bind(item.adapter, request_id)
        load_seconds, language, sampling = time.perf_counter() - started, binding.language, item.sampling
        tokens, pictures = self._tokenize(item, language)
        max_tokens, long_rope = self.room.for_answer(len(tokens), sampling.max_tokens)
        self._check_vocabulary(tokens, sampling.logit_bias, binding.vocabulary_size)
        adapter_start = binding.start_in(tokens)
        grammar, text = shape_answer(self.lexicons, language, item, tokens)
        return Sequence(
            id=request_id,
            tokens=tokens,
            prompt_length=len(tokens),
            max_tokens=max_tokens,
            end_tokens=frozenset() if sampling.ignore_eos else language.end_tokens,
            sampling=sampling,
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
            adapter=binding.adapter,
            lease=None if adapter_start is None else binding.lease,
            adapter_start=adapter_start or 0,
            adapter_load_seconds=load_seconds if binding.lease else 0.0,
            vocabulary_size=binding.vocabulary_size,
            long_rope=long_rope,
            text=text,
            grammar=grammar,
            tokenizer=language.tokenizer,
            images=self.placer.place(tokens, pictures, binding.lease, sampling.cache_salt) if self.placer else None,
        )

    def _tokenize(self, item: Item, language: Language) -> tuple[list[int], list[PromptImage]]:
        prompt, tokenizer, salt = item.prompt, language.tokenizer, item.sampling.cache_salt
        if isinstance(prompt, list):
            return prompt, self.placer.read(item.images, salt) if self.placer else []
        text = prompt if isinstance(prompt, str) else render_chat(language, prompt, item.offer)
        if self.placer is None:
            # A chat template writes the special tokens itself.
            return self._encode(tokenizer, text, add_special_tokens=isinstance(prompt, str)), []
        self.placer.check_text(text, len(item.images))
        pictures, start = self.placer.read(item.images, salt), tokenizer.bos_token
        text = text and self.placer.expand(text, pictures, start)
        # Those of vision models may leave the start token to the tokenizer.
        return self._encode(tokenizer, text, add_special_tokens=not (start and text.startswith(start))), pictures

    def _encode(self, tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool) -> list[int]:
        self.room.check_text(text, tokenizer)
        _check.text("The prompt", text)
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)) if text else []

    def _check_vocabulary(self, tokens: list[int], biases: Mapping[int, float], size: int) -> None:
        words = [token for token in tokens if token != self.placer.token] if self.placer else tokens
        for name, ids in (("The prompt", words), ("logit_bias", list(biases))):
            for token in (min(ids), max(ids)) if ids else ():
                if not 0 <= token < size:
                    expected = f"in the model's vocabulary, from 0 to {size - 1}"
                    raise _check.refuse(f"{name}'s token ids", expected, token)
