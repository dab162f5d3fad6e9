"""From the arguments of a call to checked sequences. Runs on the caller's thread, never during a step."""

import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.checks import Checker
from lorakit.engine.binding import Binder, Binding
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.images.prompt import PromptImage
from lorakit.engine.sequence import Sequence
from lorakit.engine.structure.grammar import Lexicons
from lorakit.engine.structure.shaping import shape_answer
from lorakit.engine.text import TextStream
from lorakit.errors import LorakitError, RequestError
from lorakit.lora.language import Language
from lorakit.lora.registry import AdapterRegistry
from lorakit.models.chat import render_chat
from lorakit.models.messages import Conversation, image_list, parse_conversation
from lorakit.models.rope import Lengths
from lorakit.models.tools import Offer, parse_offer
from lorakit.request import DefaultLimit, Request, Sampling

# Enough of a prompt's end to hold its last whole character.
_CONTEXT_TOKENS = 4
# Below this many for each token of the context, a text is not worth a scan of the vocabulary.
_PLAUSIBLE_TOKEN_CHARACTERS = 8
_TOOL_SETTINGS = ("tools", "tool_choice", "parallel_tool_calls")

_check = Checker(RequestError)


@dataclass(frozen=True)
class Intake:
    registry: AdapterRegistry
    base: Binding
    given_as_model: str | None  # the name of an adapter that was given in the model's place
    lengths: Lengths
    pool_tokens: int
    placer: ImagePlacer | None
    lexicons: Lexicons = field(default_factory=Lexicons)

    @property
    def default_adapter(self) -> str | None:
        return self.given_as_model if self.given_as_model in self.registry.entries else None

    def language_of(self, adapter: object) -> Language:
        """Reads the adapter if need be."""
        return Binder(self.registry, self.base).bind(adapter, "").language

    def render(self, chat: Conversation, adapter: object, offer: Offer | None) -> str:
        self._require_vision(chat.images)
        return render_chat(self.language_of(adapter), chat, offer)

    def prepare(self, prompt: object, settings: Mapping[str, Any], chat: bool) -> tuple[list[Sequence], bool]:
        """The sequences, and whether they are a batch. Nothing is submitted if any item is bad."""
        items = _batch_items(prompt, chat)
        binder, settings = Binder(self.registry, self.base), {"adapter": self.default_adapter, **settings}
        if items is None:
            return [self._sequence(prompt, settings, chat, binder)], False
        sequences = []
        for index, item in enumerate(items):
            try:
                sequences.append(self._sequence(item, settings, chat, binder))
            except LorakitError as error:
                raise type(error)(f"Item {index} of the batch: {error}") from None
        return sequences, True

    def _sequence(self, prompt: object, shared: Mapping[str, Any], chat: bool, binder: Binder) -> Sequence:
        settings = dict(shared)
        if isinstance(prompt, Request):
            # None means "not given", except that adapter=None is the base.
            own = {name: value for name, value in prompt.settings.items() if value is not None or name == "adapter"}
            prompt, settings = prompt.prompt, settings | own
        adapter = settings.pop("adapter", None)
        images = image_list(settings.pop("images", None))
        conversation = parse_conversation(prompt, settings.pop("system", None), images) if chat else None
        images = conversation.images if conversation else images
        self._require_vision(images)
        offer = parse_offer(*(settings.pop(name, None) for name in _TOOL_SETTINGS)) if chat else None
        sampling = Sampling.parse(settings)
        request_id, started = secrets.token_hex(12), time.perf_counter()
        binding = binder.bind(adapter, request_id)
        load_seconds, language = time.perf_counter() - started, binding.language
        prompt = render_chat(language, conversation, offer) if conversation else prompt
        tokens, pictures = self._tokenize(language.tokenizer, prompt, images, sampling.cache_salt, chat)
        max_tokens, long_rope = self._regime(len(tokens), sampling.max_tokens)
        words = [token for token in tokens if token != self.placer.token] if self.placer else tokens
        _check_vocabulary("The prompt", words, binding.vocabulary_size)
        _check_vocabulary("logit_bias", list(sampling.logit_bias), binding.vocabulary_size)
        adapter_start = binding.start_in(tokens)
        text = TextStream(
            partial(_decode, language.tokenizer), sampling.stop, [] if chat else tokens[-_CONTEXT_TOKENS:]
        )
        grammar, text = shape_answer(self.lexicons, language, sampling, offer, text)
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

    def _require_vision(self, images: list[object]) -> None:
        if images and self.placer is None:
            raise RequestError("This model takes only text. For images, load one such as SmolVLM-256M-Instruct.")

    def _tokenize(
        self, tokenizer: PreTrainedTokenizerBase, prompt: object, images: list[object], salt: str | None, chat: bool
    ) -> tuple[list[int], list[PromptImage]]:
        if not isinstance(prompt, str):
            return _token_ids(prompt), self.placer.read(images, salt) if self.placer else []
        if self.placer is None:
            # A chat template writes the special tokens itself.
            return self._encode(tokenizer, prompt, not chat), []
        self.placer.check_text(prompt, len(images))
        pictures, start = self.placer.read(images, salt), tokenizer.bos_token
        text = self.placer.expand(prompt, pictures, start) if prompt else prompt
        # Those of vision models may leave the start token to the tokenizer.
        return self._encode(tokenizer, text, not (start and text.startswith(start))), pictures

    def _encode(self, tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool) -> list[int]:
        # Tokenising takes a hundred times the text's size in memory, so what cannot fit is refused unread.
        context = self.lengths.context
        if (
            len(text) > _PLAUSIBLE_TOKEN_CHARACTERS * context
            and len(text) > max(map(len, tokenizer.get_vocab())) * context
        ):
            raise RequestError(
                f"A prompt of {len(text)} characters cannot fit: the context holds {context} tokens. Shorten it."
            )
        _check.text("The prompt", text)
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)) if text else []

    def _regime(self, prompt_length: int, wanted: int | None) -> tuple[int, bool]:
        """The limit on the answer, and whether the request runs on LongRoPE's long frequencies throughout."""
        limit, short = self._answer_limit(prompt_length, wanted), self.lengths.short_rope
        if short is None:
            return limit, False
        is_chosen = wanted is not None and not isinstance(wanted, DefaultLimit)
        # The answer's last token is never computed.
        if prompt_length + (max(limit - 1, 0) if is_chosen else 0) > short:
            return limit, True
        return min(limit, short - prompt_length + 1), False

    def _answer_limit(self, prompt_length: int, wanted: int | None) -> int:
        if prompt_length == 0:
            raise RequestError("The prompt is empty. Give some text, token ids, or at least one request.")
        room = min(self.lengths.context, self.pool_tokens) - prompt_length
        chosen = wanted is not None and not isinstance(wanted, DefaultLimit)
        needed = wanted if wanted is not None and chosen else 1
        if needed <= room:
            return room if wanted is None else min(wanted, room)
        limit = f"the context holds {self.lengths.context}"
        if self.pool_tokens < self.lengths.context:
            limit = f"the K/V pool holds {self.pool_tokens} (kv_cache_tokens)"
        answer = f"max_tokens={wanted}" if chosen else "one token of answer"
        cure = f"Shorten the prompt, or set max_tokens to {room} or less." if room > 0 else "Shorten the prompt."
        raise RequestError(
            f"A prompt of {prompt_length} tokens and {answer} need {prompt_length + needed} tokens, but {limit}. {cure}"
        )


def _token_ids(prompt: Any) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, list | tuple):
        raise _check.refuse("A prompt", "a string or a list of token ids", prompt)
    if any(isinstance(item, Mapping) for item in ids[:1]):
        raise RequestError("generate takes text or token ids. For a list of messages, call chat.")
    if all(type(token) is int for token in ids):
        return list(ids)
    return [_check.whole("A token id", token, 0) for token in ids]


def _check_vocabulary(name: str, ids: list[int], size: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < size:
            raise _check.refuse(f"{name}'s token ids", f"in the model's vocabulary, from 0 to {size - 1}", token)


def _batch_items(prompt: object, chat: bool) -> list[object] | None:
    """The items if `prompt` is a batch, and None if it is one prompt."""
    if getattr(prompt, "ndim", 0) == 2 and isinstance(prompt, Iterable):
        prompt = list(prompt)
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
