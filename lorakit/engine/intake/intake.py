"""From the arguments of a call to checked sequences. Runs on the caller's thread, never during a step."""

import secrets
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import LorakitError, RequestError
from lorakit.base.settings import Sampling
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.intake.adapter_selection import AdapterSelection, AdapterSelector
from lorakit.engine.intake.limits import LengthLimits
from lorakit.engine.intake.parsing import Item, parse_item, split_batch
from lorakit.engine.intake.tokenizing import PromptEncoder
from lorakit.engine.sequence import Sequence
from lorakit.lora.registry import AdapterRegistry
from lorakit.text.chat_prompt import render_chat
from lorakit.text.grammars.grammar import GrammarCompilers
from lorakit.text.grammars.shaping import shape_answer
from lorakit.text.messages import Conversation
from lorakit.text.thoughts.shaping import with_thought
from lorakit.text.tokenizer import ChatTokenizer

_check = Checker(RequestError)


@dataclass(frozen=True)
class Intake:
    registry: AdapterRegistry
    base: AdapterSelection
    given_as_model: str | None  # the name of an adapter that was given in the model's place
    limits: LengthLimits
    placer: ImagePlacer | None
    obstacle_to_images: str | None  # why there is no placer
    template_variables: Mapping[str, Any]  # for requests that do not set them
    grammar_compilers: GrammarCompilers = field(default_factory=GrammarCompilers)

    @property
    def default_adapter(self) -> str | None:
        return self.given_as_model if self.given_as_model in self.registry.entries else None

    def chat_tokenizer_of(self, adapter: object) -> ChatTokenizer:
        """Reads the adapter if need be."""
        return AdapterSelector(self.registry, self.base).select(adapter, None).chat_tokenizer

    def render(self, messages: object, settings: Mapping[str, Any]) -> str:
        item = self.parse(messages, settings, chat=True)
        assert isinstance(item.prompt, Conversation)
        selection = AdapterSelector(self.registry, self.base).select(item.adapter, None)
        selection.require("generate")
        return render_chat(selection.chat_tokenizer, item.prompt, item.tool_set).text

    def prepare(
        self, prompt: object, settings: Mapping[str, Any], chat: bool, copies: int, cancelled: threading.Event
    ) -> tuple[list[Sequence], bool]:
        """`n` or else `copies` sequences for each prompt, and whether the caller wants a list of answers.

        One bad item refuses them all.
        """
        batch = split_batch(prompt, chat)
        selector = AdapterSelector(self.registry, self.base)
        sequences: list[Sequence] = []
        wants_list = batch is not None
        for index, each in enumerate([prompt] if batch is None else batch):
            try:
                item = self.parse(each, settings, chat)
                sequences += self.sequences(item, selector, item.n or copies, cancelled)
                wants_list |= item.n is not None
            except LorakitError as error:
                error.item = None if batch is None else index
                raise
        return sequences, wants_list

    def parse(self, prompt: object, settings: Mapping[str, Any], chat: bool) -> Item:
        item = parse_item(prompt, {"adapter": self.default_adapter, **settings}, chat, self.template_variables)
        if item.images and self.placer is None:
            raise RequestError(
                f"This model takes only text, and no image: {self.obstacle_to_images}. "
                "For images, load one such as SmolVLM-256M-Instruct."
            )
        return item

    def sequences(
        self, item: Item, selector: AdapterSelector, copies: int, cancelled: threading.Event
    ) -> Iterator[Sequence]:
        """The template, the tokens, the images and the grammar are made once, however many copies there are."""
        sampling = item.sampling
        request_ids = [secrets.token_hex(12) for _ in range(copies)]

        _stop_if(cancelled)
        started = time.perf_counter()
        selection = selector.select(item.adapter, request_ids[0])
        load_seconds = time.perf_counter() - started if selection.lease else 0.0
        selection.require(item.task)
        chat_tokenizer = selection.chat_tokenizer

        _stop_if(cancelled)
        encoder = PromptEncoder(self.limits, self.placer, cancelled)
        tokens, pictures, thought = encoder.encode(item, chat_tokenizer, selection.vocabulary_size)
        max_tokens, long_rope = self.limits.for_answer(len(tokens), sampling.max_tokens, sampling.min_tokens)
        self._check_vocabulary(tokens, sampling, selection.vocabulary_size)
        adapter_start = selection.start_in(tokens)

        _stop_if(cancelled)
        is_new_turn = isinstance(item.prompt, Conversation) and item.prompt.ending == "new turn"
        continued = [] if is_new_turn else tokens
        answer_shape = shape_answer(self.grammar_compilers, chat_tokenizer, sampling, item.tool_set, continued)
        shape = with_thought(answer_shape, thought, sampling, item.tool_set)

        for copy, request_id in enumerate(request_ids):
            _stop_if(cancelled)
            if copy > 0:  # each has its own lease
                selection = selector.select(item.adapter, request_id)
            images = self.placer.place(tokens, pictures, selection.lease, sampling.cache_salt) if self.placer else None
            if images and adapter_start and images.run_across(adapter_start):
                raise RequestError("The adapter's invocation begins inside an image, whose tokens run as one.")
            yield Sequence(
                id=request_id,
                tokens=list(tokens),
                prompt_length=len(tokens),
                max_tokens=max_tokens,
                end_tokens=sampling.end_tokens(chat_tokenizer.end_tokens),
                sampling=sampling,
                seed=secrets.randbits(64) if sampling.seed is None else (sampling.seed + copy) % 2**64,
                adapter=selection.adapter,
                lease=None if adapter_start is None else selection.lease,
                adapter_start=adapter_start or 0,
                adapter_load_seconds=load_seconds,
                vocabulary_size=selection.vocabulary_size,
                long_rope=long_rope,
                text=shape.new_text(),
                grammar=shape.new_grammar(),
                tokenizer=chat_tokenizer.tokenizer,
                images=images,
            )

    def _check_vocabulary(self, tokens: list[int], sampling: Sampling, size: int) -> None:
        words = [token for token in tokens if token != self.placer.token] if self.placer else tokens
        _check_ids("The prompt", words, size)
        _check_ids("logit_bias", sampling.logit_bias, size, setting="logit_bias")
        _check_ids("stop_token_ids", sampling.stop_token_ids, size, setting="stop_token_ids")


def _check_ids(name: str, ids: Collection[int], vocabulary_size: int, setting: str | None = None) -> None:
    if not ids:
        return
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocabulary_size:
            expected = f"in the model's vocabulary, from 0 to {vocabulary_size - 1}"
            error = _check.refuse(f"{name}'s token ids", expected, token)
            error.field = setting
            raise error


def _stop_if(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise RequestError("The request was cancelled before it was submitted.")
