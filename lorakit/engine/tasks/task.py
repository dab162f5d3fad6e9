"""A task says which positions' hidden states it needs, consumes them, and makes its result of them."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from lorakit.backends.protocol import Floats
from lorakit.base.events import TaskName
from lorakit.lora.tasks.classifier import ClassifierHead
from lorakit.results import Classification, Completion


class Task(ABC):
    """Both kinds start from the sum of some hidden states: those of one token, or of many."""

    name: ClassVar[TaskName]

    def __init__(self, positions: range) -> None:
        # Those that it has yet to consume. A cache hit may reach up to them, also after a preemption.
        self.positions = positions
        self._total = np.zeros(1)

    def consume(self, hidden: Floats) -> None:
        """Takes the states of its next positions."""
        # One at a time, so that no bit depends on where the prompt was cut into spans.
        for row in hidden:
            self._total = self._total + row
        self.positions = self.positions[len(hidden) :]

    @abstractmethod
    def result(self, completion: Completion) -> Classification | Floats:
        """For a request that has ended well. `completion` is its empty answer."""


class ClassifyTask(Task):
    name = "classify"

    def __init__(self, tokens: list[int], head: ClassifierHead) -> None:
        position = head.pooled_position(tokens)
        super().__init__(range(position, position + 1))
        self._head = head

    def result(self, completion: Completion) -> Classification:
        labels = self._head.labels
        logits = self._head.logits(self._total)
        assert not isinstance(completion.adapter, dict)
        return Classification(
            id=completion.id,
            label=labels[int(logits.argmax())],
            scores=dict(zip(labels, self._head.scores(logits).tolist(), strict=True)),
            logits=logits.tolist(),
            adapter=completion.adapter,
            prompt_token_ids=completion.prompt_token_ids,
            cached_tokens=completion.cached_tokens,
        )


class EmbedTask(Task):
    name = "embed"

    def __init__(self, positions: range, dimensions: int) -> None:
        super().__init__(positions)
        self.dimensions = dimensions

    def result(self, completion: Completion) -> Floats:
        """A sum has the direction of the mean."""
        vector = self._total[: self.dimensions]
        length = np.sqrt(np.square(vector).sum())
        unit: Floats = (vector / (length or 1.0)).astype(np.float32)
        return unit
