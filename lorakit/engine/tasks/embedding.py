"""Settles a request's settings for embedding against what the model's files say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.base.errors import ContextOverflowError, RequestError, suggestion
from lorakit.base.task_settings import POOLING_MODES, EmbeddingSettings
from lorakit.engine.intake.adapter_selection import AdapterSelection
from lorakit.engine.sequence import Sequence
from lorakit.engine.tasks.task import EmbedTask
from lorakit.lora.tasks.pooling import PoolingConfig
from lorakit.text.encoding import tokenize


@dataclass(frozen=True)
class EmbeddingPlan:
    config: PoolingConfig
    mode: str
    dimensions: int
    prompt: str
    is_prompt_chosen: bool  # by the request, and not by default

    def prompted(self, text: str | list[Any]) -> str | list[Any]:
        """What sentence-transformers would give to the model. Token ids are taken as they are."""
        if not text:
            return text  # which is refused as empty
        if isinstance(text, str):
            if self.config.chat_variables is None:
                return self._cased(self.prompt + text)
            text = [{"role": "user", "content": self._cased(text)}]
        if isinstance(text[0], Mapping):
            return [{"role": "system", "content": self._cased(self.prompt)}, *text] if self.prompt else text
        if self.prompt and self.is_prompt_chosen:
            raise RequestError("A prompt cannot go before token ids. Give text, or put its tokens among them.")
        return text

    def with_chat_variables(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The request's settings, over those that the files give to the chat template."""
        variables = dict(self.config.chat_variables or {})
        merged = dict(settings)
        add_generation_prompt = variables.pop("add_generation_prompt", None)
        if merged.get("add_generation_prompt") is None:
            merged["add_generation_prompt"] = add_generation_prompt
        given = merged.get("chat_template_kwargs") or {}
        if variables and isinstance(given, Mapping):
            merged["chat_template_kwargs"] = {**variables, **given}
        return merged

    def task_for(self, sequence: Sequence, is_plain_text: bool) -> EmbedTask:
        length = sequence.prompt_length
        limit = self.config.max_tokens
        if limit and length > limit:
            raise ContextOverflowError(
                f"The text has {length} tokens, and the model's max_seq_length is {limit}. Shorten it, or set "
                "truncate_prompt_tokens to -1 to cut it as sentence-transformers does.",
                prompt_tokens=length,
                limit=limit,
            )
        first = 0
        if is_plain_text and self.prompt and not self.config.includes_prompt:
            first = _prompt_length(sequence.tokenizer, self._cased(self.prompt))
        if first >= length:
            raise RequestError("The text adds no token to the prompt, which this model leaves out of its pooling.")
        if self.mode == "last":
            first = length - 1
        return EmbedTask(range(first, length), self.dimensions)

    def _cased(self, text: str) -> str:
        return text.lower() if self.config.lower_case else text


def plan_embedding(selection: AdapterSelection, settings: EmbeddingSettings, hidden_size: int) -> EmbeddingPlan:
    config, *others = (capabilities.pooling for capabilities in selection.capabilities.values())
    if any(other != config for other in others):
        raise RequestError("These adapters differ in their pooling or prompts, so cannot be blended.")
    if config.problem:
        raise RequestError(*config.problem.args)
    mode = settings.pooling or config.mode
    if mode not in POOLING_MODES:
        raise RequestError(
            f"The model's files ask for {mode[:200]} pooling, and lorakit has only last and mean. "
            "To use one of those all the same, set pooling.",
            field="pooling",
        )
    if settings.dimensions and settings.dimensions > hidden_size:
        message = f"dimensions is {settings.dimensions}, but the model's embeddings have only {hidden_size}."
        raise RequestError(message, field="dimensions")
    return EmbeddingPlan(
        config=config,
        mode=mode,
        dimensions=min(settings.dimensions or config.dimensions or hidden_size, hidden_size),
        prompt=_choose_prompt(config, settings),
        is_prompt_chosen=settings.prompt is not None or settings.prompt_name is not None,
    )


def _choose_prompt(config: PoolingConfig, settings: EmbeddingSettings) -> str:
    if settings.prompt is not None:
        if settings.prompt_name is not None:
            raise RequestError("Give prompt or prompt_name, not both.", field="prompt_name")
        return settings.prompt
    name = config.default_prompt_name if settings.prompt_name is None else settings.prompt_name
    if name is None:
        return ""
    if name not in config.prompts:
        known = f" Its prompts are {', '.join(config.prompts)}." if config.prompts else " Give the text as prompt."
        hint = suggestion(name, config.prompts) or known
        raise RequestError(f"The model has no prompt named {name[:200]!r}.{hint}", field="prompt_name")
    return config.prompts[name]


def _prompt_length(tokenizer: PreTrainedTokenizerBase, prompt: str) -> int:
    """By sentence-transformers' rule: its tokens when it stands alone, but for a closing special one."""
    tokens = tokenize(tokenizer, prompt, add_special_tokens=True)["input_ids"]
    is_closed = bool(tokens) and tokens[-1] in tokenizer.all_special_ids
    return len(tokens) - is_closed
