"""Chooses a chat template and runs it, in the sandbox if an adapter brought it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorakit.base.errors import RequestError, first_line
from lorakit.text.continuation import cut_at_mark, mark_content, mark_thought
from lorakit.text.messages import Ending, Message
from lorakit.text.sandbox import Sandbox, WorkerStoppedError
from lorakit.text.tokenizer import ChatTokenizer

Tools = list[dict[str, Any]] | None

# transformers tidies the messages before a template sees them. This template writes the result down for the sandbox.
_DUMP_VARIABLES = (
    "{{ dict(variables, messages=messages, tools=tools, documents=variables.get('documents'),"
    " add_generation_prompt=add_generation_prompt) | tojson }}"
)
_RENDER_IN_SANDBOX = "lorakit.text.template_rendering:render"

# An adapter's template may add this much to its input, which may itself grow by escapes and indents.
_MOST_ADDED_CHARACTERS = 2**20
_MOST_GROWTH = 4


@dataclass(frozen=True)
class ChatTemplate:
    chat_tokenizer: ChatTokenizer
    source: str
    variables: Mapping[str, Any] = field(default_factory=dict)
    ending: Ending = "new turn"

    def plain(self) -> "ChatTemplate":
        """Without what one request chose, for probes whose findings all requests share."""
        return ChatTemplate(self.chat_tokenizer, self.source)

    def apply(self, messages: list[Message], tools: Tools) -> str:
        try:
            return self._render(messages, tools)
        except Exception as error:  # a template is a program, and may raise anything
            raise _refusal(error) from error

    def try_apply(self, messages: list[Message], tools: Tools) -> str | None:
        """None if the template objects to these messages, which it then always will."""
        try:
            return self._render(messages, tools)
        except WorkerStoppedError as error:  # says nothing about the messages
            raise _refusal(error) from error
        except Exception:
            return None

    def _render(self, messages: list[Message], tools: Tools) -> str:
        if self.ending in ("new turn", "closed"):
            return self._render_whole(messages, tools)
        mark = mark_content if self.ending == "continued" else mark_thought
        marked, marked_text = mark(messages[-1])
        return cut_at_mark(self._render_whole([*messages[:-1], marked], tools), marked_text)

    def _render_whole(self, messages: list[Message], tools: Tools) -> str:
        sandbox = self.chat_tokenizer.sandbox
        if sandbox is None:
            return self._render_here(self.source, messages, tools, self.variables)
        return self._render_in(sandbox, messages, tools)

    def _render_here(
        self, source: str, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any]
    ) -> str:
        text = self.chat_tokenizer.tokenizer.apply_chat_template(
            messages,
            tools,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=self.ending == "new turn",
            **variables,
        )
        return str(text)

    def _render_in(self, sandbox: Sandbox, messages: list[Message], tools: Tools) -> str:
        """Jinja's own sandbox keeps a template from Python, but not from `9 ** (9 ** 9)` or a string that doubles."""
        dumped = self._render_here(_DUMP_VARIABLES, messages, tools, {"variables": self.variables})
        most_characters = _MOST_ADDED_CHARACTERS + _MOST_GROWTH * len(dumped)
        variables = dumped.encode(errors="surrogatepass")
        del dumped  # a copy of a prompt that may be huge
        special_tokens = self.chat_tokenizer.tokenizer.special_tokens_map
        return str(sandbox.run(_RENDER_IN_SANDBOX, self.source, variables, special_tokens, most_characters))


def choose_template(chat_tokenizer: ChatTokenizer, tools: Tools) -> ChatTemplate:
    """Of several named templates, transformers takes "tool_use" when there are tools, and otherwise "default"."""
    templates = chat_tokenizer.template_in_use
    if not templates:
        raise RequestError("This model has no chat template. Use generate, --raw or /v1/completions.")
    if isinstance(templates, str):
        return ChatTemplate(chat_tokenizer, templates)
    name = "tool_use" if tools and "tool_use" in templates else "default"
    if name not in templates:
        raise RequestError(
            f"The chat templates are named {', '.join(sorted(templates))}, and none is the default. "
            "Save one as chat_template.jinja."
        )
    return ChatTemplate(chat_tokenizer, templates[name])


def _refusal(error: Exception) -> RequestError:
    return RequestError(f"The chat template refused these messages: {first_line(error)}.")
