"""Each candidate's greedy answer, and whether it is the expected one.

Scoring has already shown the likeliest token at each position of the expected answer. Up to the first that differs,
those are the greedy answer. So a right answer needs no generating, and neither does one that has gone wrong.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lorakit.base.dataset_fields import as_list, is_assistant, text_of
from lorakit.base.errors import ContextOverflowError
from lorakit.base.events import FinishReason
from lorakit.base.sampling import Choice
from lorakit.base.settings import DEFAULT_MAX_TOKENS, DefaultLimit
from lorakit.engine.sequence import Sequence
from lorakit.evaluation.candidates import Candidate
from lorakit.evaluation.data.cells import Text
from lorakit.evaluation.options import EvaluationOptions
from lorakit.evaluation.scoring.likelihood import UNKNOWN, Scores, computation_of
from lorakit.evaluation.scoring.passages import Reading
from lorakit.evaluation.scoring.requests import Requests
from lorakit.results import Completion, Delta
from lorakit.text.tools import parse_calls

MISMATCH = "mismatch"  # the finish_reason of an answer that was cut where it went wrong


@dataclass(eq=False)
class Answer:
    sequence: Sequence
    place: str
    accepted: tuple[str, ...]  # what counts as exact, stripped
    text_so_far: str = ""
    completion: Completion | None = None

    @property
    def output(self) -> str:
        assert self.completion is not None
        return _with_calls(self.completion.text, self.completion.tool_calls)

    @property
    def finish_reason(self) -> str:
        assert self.completion is not None
        return MISMATCH if self.completion.finish_reason == "cancelled" else self.completion.finish_reason

    @property
    def is_exact(self) -> bool:
        return self.finish_reason != MISMATCH and self.output.strip() in self.accepted

    def may_match(self, delta: Delta) -> bool:
        self.text_so_far += delta.text
        return any(text.startswith(self.text_so_far.strip()) for text in self.accepted)


class Answerer:
    def __init__(self, requests: Requests, options: EvaluationOptions) -> None:
        self._requests = requests
        self._options = options

    def has_room(self, candidate: Candidate, reading: Reading) -> bool:
        if reading.prompt is None:
            return True
        try:
            self._sequence(candidate, reading)
        except ContextOverflowError:
            return False
        return True

    def accepted(self, candidate: Candidate, reading: Reading, expected: str) -> tuple[str, ...]:
        """The expected answer as it is written, and as it would come out of a model: without its thought, say."""
        sequence = self._sequence(candidate, reading)
        tokens = reading.passages[-1].tokens
        if tokens[: sequence.prompt_length] != sequence.tokens:
            return (expected.strip(),)
        sequence.grammar = None  # the data need not obey it
        sequence.max_tokens = len(tokens)
        if _replay(sequence, tokens[sequence.prompt_length :]) is None:  # cut off by max_length
            return (expected.strip(),)
        completion = sequence.finish("stop")
        as_written = _with_calls(completion.text, completion.tool_calls).strip()
        return expected.strip(), as_written or expected.strip()

    def start(
        self,
        candidate: Candidate,
        reading: Reading,
        place: str,
        accepted: tuple[str, ...],
        scores: Scores | None,
        default_limit: int | None = None,
    ) -> Answer:
        """With as much of the answer as its scores show."""
        sequence = self._sequence(candidate, reading, default_limit)
        answer = Answer(sequence, place, accepted)
        if scores and (reason := _replay(sequence, _greedy_start(sequence, scores))):
            answer.completion = sequence.finish(reason)
        return answer

    def finish(self, answers: list[Answer], in_full: bool) -> None:
        unfinished = []
        for answer in answers:
            if answer.completion:
                continue
            if in_full or answer.may_match(answer.sequence.take_delta()):
                unfinished.append(answer)
            else:
                answer.completion = answer.sequence.finish("cancelled")

        def may_match(delta: Delta) -> bool:
            return unfinished[delta.index].may_match(delta)

        sequences = [answer.sequence for answer in unfinished]
        places = [answer.place for answer in unfinished]
        completions = self._requests.run(sequences, places, None if in_full else may_match)
        for answer, completion in zip(unfinished, completions, strict=True):
            answer.completion = completion

    def _sequence(self, candidate: Candidate, reading: Reading, default_limit: int | None = None) -> Sequence:
        is_chat = isinstance(reading.prompt, list)
        default_limit = default_limit or max(DEFAULT_MAX_TOKENS, 2 * answer_length(reading))
        settings = {
            **reading.settings,
            "max_tokens": DefaultLimit(self._options.max_tokens or default_limit),
            "stop": self._options.stop,
        }
        if is_chat:
            settings["add_generation_prompt"] = True
        return self._requests.sequence(candidate, reading.prompt, settings, is_chat)


def answer_length(reading: Reading) -> int:
    return len(reading.passages[-1].scored)


def expected_output(answer: Text) -> str:
    """Of an answer that goes on after a tool's reply, the part before it."""
    if isinstance(answer, str):
        return answer
    texts = []
    calls = []
    for message in answer:
        if not is_assistant(message):
            break
        texts.append(text_of(message))
        calls += parse_calls("tool_calls", as_list(message.get("tool_calls", [])))
    return _with_calls("\n".join(filter(None, texts)), calls)


def _with_calls(text: str, calls: list[dict[str, Any]]) -> str:
    """Each call on a line, written so that equal calls are equal text."""
    if not calls:
        return text
    lines = [text.strip()] if text.strip() else []
    for call in calls:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except ValueError:  # a call that the limit cut short
                lines.append(f"{name}({arguments}")
                continue
        lines.append(f"{name}({json.dumps(arguments, sort_keys=True, ensure_ascii=False)})")
    return "\n".join(lines)


def _greedy_start(sequence: Sequence, scores: Scores) -> list[int]:
    """Nothing, if the answer is not computed as the passage was, or a grammar has a say in it."""
    tokens = scores.passage.tokens
    is_same_prompt = tokens[: sequence.prompt_length] == sequence.tokens
    if sequence.grammar or not is_same_prompt or computation_of(sequence) != scores.computation:
        return []
    start = []
    for position in range(sequence.prompt_length, len(tokens)):
        likeliest = int(scores.likeliest[position])
        if likeliest == UNKNOWN:
            break
        start.append(likeliest)
        if likeliest != tokens[position]:
            break
    return start


def _replay(sequence: Sequence, tokens: Iterable[int]) -> FinishReason | None:
    """As if steps had chosen them. If it goes on, the engine computes them as it would after a preemption."""
    for token in tokens:
        if reason := sequence.append(Choice(token)):
            return reason
    return None
