"""The answers of several adapters to one prompt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.base.settings import DEFAULT_MAX_TOKENS, DefaultLimit, Request
from lorakit.display.records import AnswerColumn
from lorakit.display.side_by_side import SideBySide
from lorakit.results import Completion, as_answer
from lorakit.tracing.prefix_match import common_prefix_length

if TYPE_CHECKING:
    from rich.console import RenderableType

_check = Checker(RequestError)


def requests_to_compare(
    prompt: object,
    adapters: object,
    settings: Mapping[str, Any],
) -> list[Request]:
    settings = dict(settings)
    if isinstance(prompt, Request):
        settings.update(prompt.settings)
        prompt = prompt.prompt
    if "adapter" in settings:
        raise RequestError(
            "compare takes a list of adapters, as in adapters=[None, 'sql'], and no adapter=.",
        )
    if settings.get("max_tokens") is None:
        settings["max_tokens"] = DEFAULT_MAX_TOKENS
    return [Request(prompt, **settings, adapter=adapter) for adapter in _as_list(adapters)]


def _as_list(adapters: object) -> list[Any]:
    # A string and a blend can be iterated too, but each is one adapter.
    if isinstance(adapters, Iterable) and not isinstance(adapters, str | Mapping):
        listed = list(adapters)
        if listed:
            return listed
    raise _check.refuse("adapters", 'a list of adapters, with None or "base" for the base model', adapters)


class Comparison(list[Completion]):
    """A Completion for each adapter, in order."""

    def __init__(self, completions: Iterable[Completion], max_tokens: int) -> None:
        super().__init__(completions)
        self._max_tokens = max_tokens

    @property
    def departures(self) -> list[int | None]:
        """For each answer, the index of its first token that is not the base's, or None.

        If the base is not among them, the first answer stands in for it.
        """
        reference = self._reference_index()
        return [_departure(completion, self[reference]) for completion in self]

    @property
    def notes(self) -> list[str]:
        """Says so if a limit that the caller did not choose cut an answer short."""
        if isinstance(self._max_tokens, DefaultLimit) and any(map(self._reached_limit, self)):
            return [f"Stopped at {self._max_tokens} new tokens. Pass max_tokens for more."]
        return []

    def _repr_html_(self) -> str:
        return self._view().html()

    def __rich__(self) -> RenderableType:
        return self._view().rich()

    def __repr__(self) -> str:
        return "\n".join([f"Comparison({super().__repr__()})", *self.notes])

    def _reached_limit(self, completion: Completion) -> bool:
        """The end of the context gives "length" too."""
        is_cut = completion.finish_reason == "length"
        return is_cut and len(completion.token_ids) == self._max_tokens

    def _reference_index(self) -> int:
        adapters = [completion.adapter for completion in self]
        return adapters.index(None) if None in adapters else 0

    def _view(self) -> SideBySide:
        answers = [as_answer(completion) for completion in self]
        columns = list(map(AnswerColumn, answers, self.departures))
        return SideBySide(columns, answers[self._reference_index()], self.notes)


def _departure(completion: Completion, reference: Completion) -> int | None:
    if completion.token_ids == reference.token_ids:
        return None
    return common_prefix_length(completion.token_ids, reference.token_ids)
