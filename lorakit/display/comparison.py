"""The answers of several adapters to one prompt."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import RenderableType

from lorakit.base.checks import Checker
from lorakit.base.errors import RequestError
from lorakit.base.settings import DEFAULT_MAX_TOKENS, DefaultLimit, Request
from lorakit.display.side_by_side import SideBySide
from lorakit.results import Completion

_check = Checker(RequestError)


def requests_to_compare(prompt: object, adapters: object, settings: Mapping[str, Any]) -> list[Request]:
    if isinstance(prompt, Request):
        prompt, settings = prompt.prompt, {**settings, **prompt.settings}
    if "adapter" in settings:
        raise RequestError("compare takes a list of adapters, as in adapters=[None, 'sql'], and no adapter=.")
    if not isinstance(adapters, Iterable) or isinstance(adapters, str | Mapping) or not (chosen := list(adapters)):
        raise _check.refuse("adapters", "a list of adapters, with None for the base model", adapters)
    if settings.get("max_tokens") is None:
        settings = {**settings, "max_tokens": DEFAULT_MAX_TOKENS}
    return [Request(prompt, **settings, adapter=adapter) for adapter in chosen]


class Comparison(list[Completion]):
    """A Completion for each adapter, in order."""

    def __init__(self, completions: Iterable[Completion], max_tokens: int) -> None:
        super().__init__(completions)
        self._max_tokens = max_tokens

    @property
    def departures(self) -> list[int | None]:
        """For each answer, the index of its first token that is not the base's, or None if there is none.

        If the base is not among them, the first answer stands in for it.
        """
        return [_departure(completion.token_ids, self._reference.token_ids) for completion in self]

    @property
    def notes(self) -> list[str]:
        """Says so if a limit that the caller did not choose cut an answer short."""
        cut = any(each.finish_reason == "length" and len(each.token_ids) == self._max_tokens for each in self)
        if cut and isinstance(self._max_tokens, DefaultLimit):
            return [f"Stopped at {self._max_tokens} new tokens. Pass max_tokens for more."]
        return []

    @property
    def _reference(self) -> Completion:
        return next((completion for completion in self if completion.adapter is None), self[0])

    def _repr_html_(self) -> str:
        return SideBySide(self, self._reference, self.departures, self.notes).html()

    def __rich__(self) -> RenderableType:
        return SideBySide(self, self._reference, self.departures, self.notes).rich()

    def __repr__(self) -> str:
        return "\n".join([f"Comparison({super().__repr__()})", *self.notes])


def _departure(tokens: list[int], reference: list[int]) -> int | None:
    if tokens == reference:
        return None
    pairs = enumerate(zip(tokens, reference, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(tokens), len(reference)))
