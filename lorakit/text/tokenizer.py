"""The tokenizer, chat template and end tokens that a model or an adapter is used with."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.text.sandbox import Sandbox
from lorakit.text.thoughts.syntax import ThoughtSyntax

# As a tokenizer's `chat_template` has it: one template's source, or several by name.
Templates = str | dict[str, str]


@dataclass(frozen=True)
class ChatTokenizer:
    tokenizer: PreTrainedTokenizerBase
    template: Templates | None  # None for the tokenizer's own
    end_tokens: frozenset[int]
    sandbox: Sandbox | None = None  # for a template that an adapter brought
    has_images: bool = False
    # The tokenizer's own, where the processor's has taken its place.
    unused_template: Templates | None = None
    added_tokens: frozenset[int] = frozenset()  # the special ones that an adapter has and its base has not
    model_width: int = 0  # its hidden size, which tells apart models that share a template

    # What trying the templates out has shown. Each key holds the source, since a user may assign another.
    shown_forms: dict[Hashable, bool] = field(default_factory=dict, init=False, compare=False)
    thought_syntaxes: dict[str, ThoughtSyntax | None] = field(default_factory=dict, init=False, compare=False)
    tool_uses: dict[str, Any] = field(default_factory=dict, init=False, compare=False)
    turn_markers: dict[str, dict[int, str]] = field(default_factory=dict, init=False, compare=False)

    @property
    def template_in_use(self) -> Templates | None:
        template: Templates | None = self.template or self.tokenizer.chat_template
        return template
