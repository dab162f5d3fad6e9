"""From `adapters=` to a named source for each adapter. It needs no model."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from lorakit.base.checks import Checker, as_path
from lorakit.base.names import default_name
from lorakit.base.options import Source
from lorakit.display.wording import BASE, adapter_label
from lorakit.evaluation.options import EvaluationError
from lorakit.lora.checkpoints import checkpoints_in, has_own_adapter

_LIVE = "live"

_check = Checker(EvaluationError)


class Named(NamedTuple):
    """An entry of a list, for names that may still clash."""

    name: str
    source: Source


@dataclass(frozen=True)
class NamedSource:
    name: str
    source: object
    is_known: bool = False  # a name that the engine has, or a blend of such
    run: str = ""  # the name of its training folder
    is_final: bool = False  # saved in the training folder itself, and often a copy of a checkpoint


def list_sources(adapters: object, known: Collection[str]) -> list[NamedSource]:
    """A training folder stands for its checkpoints. The base is left out."""
    sources: list[NamedSource] = []
    for name, source in _entries(adapters):
        if source is not None and not (isinstance(source, str) and source == BASE and BASE not in known):
            sources += _expand(name, source, known)
    return _name_apart(_without_repeats(sources))


def _entries(adapters: object) -> list[tuple[str | None, object]]:
    if isinstance(adapters, Mapping) and not _is_blend(adapters):
        return [(_check.text("An adapter's name", name), source) for name, source in adapters.items()]
    is_one = isinstance(adapters, str | Mapping) or hasattr(adapters, "forward")
    if isinstance(adapters, Iterable) and not is_one:
        return [each if isinstance(each, Named) else (None, each) for each in adapters]
    return [(None, adapters)]


def _is_blend(source: object) -> bool:
    return isinstance(source, Mapping) and bool(source) and all(isinstance(each, Real) for each in source.values())


def _expand(name: str | None, source: object, known: Collection[str]) -> list[NamedSource]:
    if isinstance(source, Mapping) and _is_blend(source):
        return [NamedSource(name or adapter_label(source), source, is_known=True)]
    if isinstance(source, str) and source in known:
        return [NamedSource(name or source, source, is_known=True)]
    if not isinstance(source, str | os.PathLike):
        return [NamedSource(name or _LIVE, source)]

    folder = as_path(source)
    name = name or default_name(source)
    checkpoints = checkpoints_in(folder) if os.fspath(source) else []
    if not checkpoints:
        return [NamedSource(name, source)]
    sources = [NamedSource(checkpoint.name, checkpoint, run=name) for checkpoint in checkpoints]
    if has_own_adapter(folder):
        sources.append(NamedSource(name, folder, run=name, is_final=True))
    return sources


def _without_repeats(sources: list[NamedSource]) -> list[NamedSource]:
    distinct: dict[object, NamedSource] = {}
    for each in sources:
        path = _path_of(each)
        identity: object = path.resolve() if path else id(each.source)
        if each.is_known:
            identity = str(each.source)
        distinct.setdefault((each.name, identity), each)
    return list(distinct.values())


def _name_apart(sources: list[NamedSource]) -> list[NamedSource]:
    """Two runs both have a checkpoint-10, so the names that clash take their folder's as well."""
    counts = Counter([BASE, *(each.name for each in sources)])
    clashes = any(counts[each.name] > 1 for each in sources if each.run)
    named = []
    for each in sources:
        is_checkpoint = bool(each.run) and not each.is_final
        path = _path_of(each)
        if is_checkpoint and clashes:
            each = replace(each, name=f"{each.run}/{each.name}")
        elif counts[each.name] > 1 and path:
            each = replace(each, name=f"{path.absolute().parent.name}/{each.name}")
        elif each.name == BASE:
            each = replace(each, name=adapter_label(each.name))
        named.append(each)
    for name, count in Counter(each.name for each in named).items():
        if count > 1:
            raise EvaluationError(
                f"{count} adapters would be named {name!r}. Name them apart: as NAME=SOURCE, or in Python with a dict."
            )
    return named


def _path_of(each: NamedSource) -> Path | None:
    if each.is_known or not isinstance(each.source, str | os.PathLike):
        return None
    return as_path(each.source)
