"""Which tasks a model or an adapter can be asked for."""

from dataclasses import dataclass, field

from lorakit.base.errors import RequestError
from lorakit.base.events import TaskName
from lorakit.lora.tasks.classifier import ClassifierConfig, ClassifierHead
from lorakit.lora.tasks.pooling import PoolingConfig

# Its hidden states need no head, so a language model can embed too.
LANGUAGE_MODEL_TASKS: frozenset[TaskName] = frozenset({"generate", "embed"})

_HOW_TO_ASK: dict[TaskName, str] = {
    "generate": "Use chat or generate, or /v1/chat/completions.",
    "classify": "Use engine.classify, or /classify.",
    "embed": "Use engine.embed, or /v1/embeddings.",
}
_NOUNS: dict[TaskName, str] = {
    "generate": "for generating text (CAUSAL_LM)",
    "classify": "a classifier (SEQ_CLS)",
    "embed": "an embedding model (FEATURE_EXTRACTION)",
}


@dataclass(frozen=True)
class Capabilities:
    tasks: frozenset[TaskName] = LANGUAGE_MODEL_TASKS
    head: ClassifierHead | None = None  # if it classifies
    pooling: PoolingConfig = field(default_factory=PoolingConfig)
    # Of a base: what its classifiers take from it, where their own files are silent.
    classifier_defaults: ClassifierConfig = field(default_factory=ClassifierConfig)

    @property
    def main_task(self) -> TaskName:
        return next(task for task in _NOUNS if task in self.tasks)

    @property
    def noun(self) -> str:
        """Completes "It is ..."."""
        return _NOUNS[self.main_task]

    def require(self, task: TaskName, adapter: str | None) -> None:
        if task in self.tasks:
            return
        subject = "The base model" if adapter is None else f"The adapter {adapter!r}"
        cure = _HOW_TO_ASK[self.main_task]
        if adapter is None and task == "classify":
            cure = "Name an adapter that is a classifier (SEQ_CLS)."
        raise RequestError(f"{subject} is {self.noun}, so it cannot {task}. {cure}", code="wrong_task")
