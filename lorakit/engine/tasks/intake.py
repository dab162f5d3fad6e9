"""From the arguments of `classify` or `embed` to sequences, each with its task."""

import numbers
import threading
import time
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

from lorakit.base.checks import Checker
from lorakit.base.errors import ContextOverflowError, LorakitError, RequestError
from lorakit.base.events import TaskName
from lorakit.base.settings import Request
from lorakit.base.task_settings import (
    CLASSIFY_SETTINGS,
    EMBED_SETTINGS,
    SHARED_WITH_CHAT,
    TO_THE_LIMIT,
    EmbeddingSettings,
    TextSettings,
)
from lorakit.engine.intake.adapter_selection import AdapterSelection, AdapterSelector
from lorakit.engine.intake.intake import Intake
from lorakit.engine.intake.parsing import Item, as_list, overrides_of
from lorakit.engine.sequence import Sequence
from lorakit.engine.tasks.embedding import EmbeddingPlan, plan_embedding
from lorakit.engine.tasks.task import ClassifyTask, EmbedTask
from lorakit.engine.tasks.truncation import first_tokens

_check = Checker(RequestError)


class TaskIntake:
    """Lasts for one call, so that a swap of an adapter cannot fall between two of its texts."""

    def __init__(
        self,
        intake: Intake,
        task: TaskName,
        hidden_size: int,
        cancelled: threading.Event,
        selector: AdapterSelector | None = None,
    ) -> None:
        self._intake = intake
        self._task = task
        self._hidden_size = hidden_size
        self._cancelled = cancelled
        self._selector = selector or AdapterSelector(intake.registry, intake.base)

    def prepare(self, texts: object, settings: Mapping[str, Any], most_tokens: int | None = None) -> list[Sequence]:
        """One bad item refuses them all."""
        batch = _split_texts(texts)
        settings = {"adapter": self._intake.default_adapter, **settings}
        sequences = []
        total_tokens = 0
        for index, text in enumerate(batch):
            try:
                sequences.append(self.sequence(text, settings))
            except LorakitError as error:
                error.item = index if len(batch) > 1 else None
                raise
            total_tokens += sequences[-1].prompt_length
            if most_tokens and index > 0 and total_tokens > most_tokens:
                raise RequestError(
                    f"The first {index + 1} texts have {total_tokens:,} tokens, and the limit for a request is "
                    f"{most_tokens:,}. Send them in parts."
                )
        _check_same_dimensions(sequences)
        return sequences

    def sequence(self, text: object, settings: Mapping[str, Any]) -> Sequence:
        if isinstance(text, Request):
            settings = {**settings, **overrides_of(text)}
            text = text.prompt
        text = _check_text(text)
        _check.names("setting", settings, EMBED_SETTINGS if self._task == "embed" else CLASSIFY_SETTINGS)
        started = time.perf_counter()
        selection = self._selector.select(settings["adapter"], None)
        load_seconds = time.perf_counter() - started if selection.lease else 0.0
        selection.require(self._task)
        if self._task == "embed":
            plan = plan_embedding(selection, EmbeddingSettings.pick(settings), self._hidden_size)
            sequence = self._embedding(text, settings, selection, plan)
        else:
            (capabilities,) = selection.capabilities.values()
            assert capabilities.head is not None
            sequence = self._tokenized(text, settings, selection)
            sequence.task = ClassifyTask(sequence.tokens, capabilities.head)
        sequence.adapter_load_seconds = load_seconds
        return sequence

    def _embedding(
        self,
        text: str | list[Any],
        settings: Mapping[str, Any],
        selection: AdapterSelection,
        plan: EmbeddingPlan,
    ) -> Sequence:
        prompted = plan.prompted(text)
        if _is_conversation(prompted):
            settings = plan.with_chat_variables(settings)
        sequence = self._tokenized(prompted, settings, selection, plan.config.max_tokens)
        sequence.task = plan.task_for(sequence, is_plain_text=isinstance(prompted, str))
        return sequence

    def _tokenized(
        self,
        text: str | list[Any],
        settings: Mapping[str, Any],
        selection: AdapterSelection,
        own_limit: int | None = None,
    ) -> Sequence:
        """A sequence with no answer. `own_limit` is the most tokens that the model's files allow."""
        options = TextSettings.pick(settings)
        shared = {name: settings[name] for name in SHARED_WITH_CHAT if name in settings}
        is_conversation = _is_conversation(text)
        if is_conversation:
            shared["add_generation_prompt"] = bool(options.add_generation_prompt)
        elif options.add_generation_prompt:
            raise RequestError("add_generation_prompt is for a conversation.", field="add_generation_prompt")
        item = self._intake.parse(text, shared, chat=is_conversation)

        count = options.truncate_prompt_tokens
        most_tokens = self._intake.limits.most_tokens
        if count == TO_THE_LIMIT:
            count = min(most_tokens, own_limit or most_tokens)
        elif count and count > most_tokens:
            count = None  # what it would cut does not fit anyway, and is refused without being read
        if count and isinstance(item.prompt, list):
            item = replace(item, prompt=item.prompt[:count])
        elif count and isinstance(item.prompt, str) and item.prompt and not item.images:
            tokens = first_tokens(selection.chat_tokenizer.tokenizer, item.prompt, count)
            item = replace(item, prompt=tokens)

        sequence = self._without_answer(item)
        if count and sequence.prompt_length > count:
            raise RequestError(
                f"It has {sequence.prompt_length} tokens, over the limit of {count}, and only plain text can be "
                "truncated. Shorten it.",
                field="truncate_prompt_tokens",
            )
        return sequence

    def _without_answer(self, item: Item) -> Sequence:
        item = replace(item, task=self._task, sampling=replace(item.sampling, max_tokens=0))
        try:
            (sequence,) = self._intake.sequences(item, self._selector, 1, self._cancelled)
        except ContextOverflowError as overflow:
            if isinstance(item.prompt, str | list) and not item.images:
                overflow.args += (" To cut it to what fits, set truncate_prompt_tokens to -1.",)
            raise
        return sequence


def _split_texts(texts: Any) -> list[object]:
    """One text, one conversation or one list of token ids is a batch of one."""
    if isinstance(texts, str | Request):
        return [texts]
    is_table = hasattr(texts, "columns")  # whose items would be the names of its columns
    if is_table or isinstance(texts, bytes | Mapping | Set) or not isinstance(texts, Iterable):
        raise _check.refuse("texts", "a string, or a list of strings or conversations", texts)
    values = as_list(texts)
    batch = values if isinstance(values, list) else list(texts)
    if batch and isinstance(batch[0], Mapping | numbers.Integral):
        return [batch]
    return batch


def _check_text(text: object) -> str | list[Any]:
    value = as_list(text)
    is_strings = isinstance(value, list) and any(isinstance(each, str) for each in value)
    if is_strings or not isinstance(value, str | list):
        raise _check.refuse("A text", "a string, a list of messages or a list of token ids", text)
    return value


def _is_conversation(text: str | list[Any]) -> bool:
    return isinstance(text, list) and bool(text) and isinstance(text[0], Mapping)


def _check_same_dimensions(sequences: list[Sequence]) -> None:
    sizes = {sequence.task.dimensions for sequence in sequences if isinstance(sequence.task, EmbedTask)}
    if len(sizes) > 1:
        raise RequestError(
            f"These embeddings would have {min(sizes)} and {max(sizes)} dimensions, so they cannot be one array. "
            "Give the same dimensions, or make a call for each."
        )
