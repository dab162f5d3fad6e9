"""From a request's prompt to its token ids, with a run of placeholders for each image."""

import threading
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from lorakit.base.checks import Checker
from lorakit.base.errors import CONTEXT_OVERFLOW, RequestError
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.images.prompt import PromptImage
from lorakit.engine.intake.parsing import Item
from lorakit.text.templates import render_chat
from lorakit.text.tokenizer import ChatTokenizer

# Below this many for each token of the context, a text is not worth a scan of the vocabulary.
_PLAUSIBLE_TOKEN_CHARACTERS = 8

_check = Checker(RequestError)


@dataclass(frozen=True)
class PromptEncoder:
    context: int  # the model's, in tokens
    placer: ImagePlacer | None
    cancelled: threading.Event

    def encode(self, item: Item, chat_tokenizer: ChatTokenizer) -> tuple[list[int], list[PromptImage]]:
        prompt, tokenizer, salt = item.prompt, chat_tokenizer.tokenizer, item.sampling.cache_salt
        if isinstance(prompt, list):
            return prompt, self.placer.read(item.images, salt, self.cancelled) if self.placer else []
        text = prompt if isinstance(prompt, str) else render_chat(chat_tokenizer, prompt, item.tool_set)
        if self.placer is None:
            # A chat template writes the special tokens itself.
            return self._encode(tokenizer, text, add_special_tokens=isinstance(prompt, str)), []
        self.placer.check_text(text, len(item.images))
        pictures, start = self.placer.read(item.images, salt, self.cancelled), tokenizer.bos_token
        text = text and self.placer.expand(text, pictures, start)
        # Those of vision models may leave the start token to the tokenizer.
        return self._encode(tokenizer, text, add_special_tokens=not (start and text.startswith(start))), pictures

    def _encode(self, tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool) -> list[int]:
        self._check_length(text, tokenizer)
        _check.text("The prompt", text)
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)) if text else []

    def _check_length(self, text: str, tokenizer: PreTrainedTokenizerBase) -> None:
        """Tokenising takes a hundred times the text's size in memory, so what cannot fit is refused unread."""
        is_plausible = len(text) <= _PLAUSIBLE_TOKEN_CHARACTERS * self.context
        if not is_plausible and len(text) > max(map(len, tokenizer.get_vocab())) * self.context:
            raise RequestError(
                f"A prompt of {len(text)} characters cannot fit: the context holds {self.context} tokens. Shorten it.",
                code=CONTEXT_OVERFLOW,
            )
