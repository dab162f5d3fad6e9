"""The tokenizer, chat template and end tokens that a model, or an adapter with its own, is used with."""

from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from lorakit.text.sandbox import Sandbox


@dataclass(frozen=True)
class ChatTokenizer:
    tokenizer: PreTrainedTokenizerBase
    template: str | None  # None for the tokenizer's own
    end_tokens: frozenset[int]
    sandbox: Sandbox | None = None  # for a template that an adapter brought
    has_images: bool = False
    unused_template: object = None  # the tokenizer's own, where the processor's has taken its place
    takes_plain_text: dict[str, bool] = field(default_factory=dict, init=False)  # by template, once tried
