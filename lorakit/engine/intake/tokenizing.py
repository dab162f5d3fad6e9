"""From a request's prompt to its token ids, with a run of placeholders for each image."""

import threading
from dataclasses import dataclass, replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lorakit.base.errors import ContextOverflowError, RequestError
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.images.prompt import PromptImage
from lorakit.engine.intake.limits import LengthLimits
from lorakit.engine.intake.parsing import Item
from lorakit.text.chat_encoding import encode_chat
from lorakit.text.chat_prompt import render_chat
from lorakit.text.encoding import check_length, tokenize
from lorakit.text.messages import Conversation
from lorakit.text.thoughts.syntax import ThoughtStart
from lorakit.text.tokenizer import ChatTokenizer


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    images: list[PromptImage]
    thought: ThoughtStart | None = None  # only a chat has one


@dataclass(frozen=True)
class PromptEncoder:
    limits: LengthLimits
    placer: ImagePlacer | None  # None for a model that takes only text
    cancelled: threading.Event

    def encode(
        self,
        item: Item,
        chat_tokenizer: ChatTokenizer,
        vocabulary_size: int,
    ) -> EncodedPrompt:
        if isinstance(item.prompt, list):
            return EncodedPrompt(item.prompt, self._read_images(item))
        try:
            if isinstance(item.prompt, str):
                encoded = self._encode_raw(item, item.prompt, chat_tokenizer.tokenizer)
            else:
                encoded = self._encode_chat(item, item.prompt, chat_tokenizer)
        except ContextOverflowError as overflow:
            raise self.limits.name_the_limit(overflow) from None
        self._check_rows(encoded.tokens, chat_tokenizer.tokenizer, vocabulary_size)
        return encoded

    def _encode_raw(
        self,
        item: Item,
        text: str,
        tokenizer: PreTrainedTokenizerBase,
    ) -> EncodedPrompt:
        check_length(tokenizer, text, self.limits.most_tokens)
        text, images = self._expand_images(item, text, tokenizer)
        if not text:  # empty, even if the tokenizer would add a start token
            return EncodedPrompt([], images)
        add_special_tokens = self.placer is None or not _has_start_token(text, tokenizer)
        return EncodedPrompt(tokenize(tokenizer, text, add_special_tokens)["input_ids"], images)

    def _encode_chat(
        self,
        item: Item,
        conversation: Conversation,
        chat_tokenizer: ChatTokenizer,
    ) -> EncodedPrompt:
        tokenizer = chat_tokenizer.tokenizer
        prompt = render_chat(chat_tokenizer, conversation, item.tool_set, self.limits.most_tokens)
        if self.placer:  # masking can hide a placeholder that was typed into a message
            self.placer.check_text(prompt.text, len(item.images))
        masked_text, images = self._expand_images(item, prompt.masked_text, tokenizer)
        if not masked_text:
            return EncodedPrompt([], images)
        # A template writes the special tokens itself, but a vision model's may leave the start
        # token to the tokenizer.
        add_special_tokens = chat_tokenizer.has_images and not _has_start_token(masked_text, tokenizer)
        prompt = replace(prompt, masked_text=masked_text)
        tokens = encode_chat(tokenizer, prompt, add_special_tokens, self.limits.most_tokens)
        return EncodedPrompt(tokens, images, prompt.thought)

    def _expand_images(
        self, item: Item, text: str, tokenizer: PreTrainedTokenizerBase
    ) -> tuple[str, list[PromptImage]]:
        if self.placer is None or not text:
            return text, []
        self.placer.check_text(text, len(item.images))
        images = self._read_images(item)
        return self.placer.expand(text, images, tokenizer.bos_token), images

    def _read_images(self, item: Item) -> list[PromptImage]:
        if self.placer is None:
            return []
        return self.placer.read(item.images, item.sampling.cache_salt, self.cancelled)

    def _check_rows(
        self,
        tokens: list[int],
        tokenizer: PreTrainedTokenizerBase,
        vocabulary_size: int,
    ) -> None:
        image_token = self.placer.token if self.placer else None
        for token in set(tokens):
            if token >= vocabulary_size and token != image_token:
                raise RequestError(
                    f"The prompt holds {tokenizer.convert_ids_to_tokens(token)!r}, which is in the tokenizer but not "
                    "in the model's vocabulary. Leave it out."
                )


def _has_start_token(text: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
