"""Shows a function's `**settings` to notebooks, for completion on Tab and for `?`."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lorakit.base.declaration import Setting

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_keywords(settings: Mapping[str, Setting]) -> Callable[[_Function], _Function]:
    """A decorator that lists these settings in the function's signature and docstring. Calls are not affected.

    mypy and editors read the same names from the `Unpack` annotation, but IPython does not.
    """

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        for name, setting in settings.items():
            annotation = f"{setting.value_type.annotation} | None"
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            parameters.append(keyword)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]

        summary = inspect.getdoc(function) or ""
        entries = [_describe(name, setting) for name, setting in settings.items()]
        function.__doc__ = "\n".join([summary, "", "Keyword Args:", *entries])
        return function

    return decorate


def _describe(name: str, setting: Setting) -> str:
    return textwrap.fill(f"{name}: {setting.help}", width=100, initial_indent=" " * 4, subsequent_indent=" " * 8)
