"""The adapters of an evaluation, read and held apart from those that the engine serves."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lorakit.display.wording import BASE
from lorakit.engine.core import EngineCore
from lorakit.engine.intake.adapter_selection import AdapterSelection, AdapterSelector
from lorakit.evaluation.options import EvaluationError
from lorakit.evaluation.sources import NamedSource
from lorakit.evaluation.training_runs import step_of
from lorakit.lora.live.adapter import is_live
from lorakit.lora.reader import AdapterVersion
from lorakit.lora.source import open_source
from lorakit.lora.tasks.capabilities import Capabilities
from lorakit.text.tokenizer import ChatTokenizer, Templates


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    adapter: object  # what `selector` knows it by
    selector: AdapterSelector  # holds one version throughout, whatever the engine loads meanwhile
    chat_tokenizer: ChatTokenizer
    vocabulary_size: int
    capabilities: Capabilities
    digest: bytes = b""
    source: str | None = None
    folder: Path | None = None
    run: str = ""
    step: int | None = None

    @property
    def template(self) -> Templates | None:
        return self.chat_tokenizer.template_in_use


def load_candidates(
    core: EngineCore, sources: list[NamedSource], tokenizer: object, notes: list[str]
) -> list[Candidate]:
    """The base comes first. `tokenizer` is that of the live models."""
    if tokenizer is not None and not any(is_live(each.source) for each in sources):
        raise EvaluationError("tokenizer= is for a live model. A saved adapter takes the tokenizer in its folder.")
    candidates: list[Candidate] = []
    for each in sources:
        candidate = _load(core, each, tokenizer)
        twins = (other for other in candidates if other.run == each.run and other.digest == candidate.digest)
        if each.is_final and (twin := next(twins, None)):
            notes.append(f"The adapter in {each.name} itself is the same as {twin.name}.")
        else:
            candidates.append(candidate)
    return [_base(core, candidates, notes), *candidates]


def _load(core: EngineCore, named: NamedSource, tokenizer: object) -> Candidate:
    registry = core.registry
    if isinstance(named.source, Mapping):
        selector = AdapterSelector(registry, core.intake.base)
        return _candidate(named.name, named.source, selector)

    source: str | None = None
    folder: Path | None = None
    version: AdapterVersion
    if named.is_known:
        version = registry.resolve(str(named.source))
        entry = registry.entries.get(str(named.source))
        if entry and entry.state:
            folder = entry.state.weights_path.parent
            source = str(folder)
    else:
        opened = open_source(named.source, tokenizer=tokenizer if is_live(named.source) else None)
        version = registry.read(named.name, opened)
        folder = opened.state.weights_path.parent if opened.state else None
        source = os.fspath(named.source) if isinstance(named.source, str | os.PathLike) else None

    selector = AdapterSelector(registry, core.intake.base, {named.name: version})
    step = step_of(named.name, folder)
    return replace(
        _candidate(named.name, named.name, selector),
        digest=version.digest,
        source=source,
        folder=folder,
        run=named.run or (folder.parent.name if folder and step is not None else ""),
        step=step,
    )


def _base(core: EngineCore, others: list[Candidate], notes: list[str]) -> Candidate:
    """A base that was never taught to chat borrows a template, and keeps its own tokens."""
    selection: AdapterSelection = core.intake.base
    base = _candidate(BASE, None, AdapterSelector(core.registry, selection))
    lender = next((other for other in others if other.template), None)
    if base.template or lender is None:
        return base
    notes.append(f"The base has no chat template, so it reads chats in that of {lender.name}.")
    chat_tokenizer = replace(base.chat_tokenizer, template=lender.template, sandbox=lender.chat_tokenizer.sandbox)
    return _candidate(BASE, None, AdapterSelector(core.registry, replace(selection, chat_tokenizer=chat_tokenizer)))


def _candidate(name: str, adapter: object, selector: AdapterSelector) -> Candidate:
    selection = selector.select(adapter, None)
    capabilities = next(iter(selection.capabilities.values()))
    return Candidate(name, adapter, selector, selection.chat_tokenizer, selection.vocabulary_size, capabilities)
