"""Scores passages: each token's log-probability, the likeliest token in its place, and the drift from the base.

The base goes first, and its distributions are kept while the adapters read the same tokens. So that they fit in
memory, passages are scored in windows, and each window finds the tokens before it in the prefix cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from lorakit.engine.sequence import Sequence
from lorakit.evaluation.candidates import Candidate
from lorakit.evaluation.scoring.passages import Passage
from lorakit.evaluation.scoring.requests import Requests

_REFERENCE_BYTES = 64 * 2**20
UNKNOWN = -1


class Job(NamedTuple):
    passage: Passage
    candidate: Candidate
    place: str
    wants_drift: bool = False


class Scores:
    """Of one passage under one candidate. Each array has an entry for each token."""

    def __init__(self, passage: Passage) -> None:
        self.passage = passage
        self.logprobs = np.zeros(len(passage.tokens))
        self.likeliest = np.full(len(passage.tokens), UNKNOWN)
        self.divergences = np.full(len(passage.tokens), np.nan)
        self.computation: object = None

    @property
    def logprob(self) -> float:
        return float(self.logprobs[self.passage.scored].sum())

    @property
    def divergence(self) -> float:
        """NaN if the base cannot read the passage."""
        return float(self.divergences[self.passage.scored].sum())


def computation_of(sequence: Sequence) -> object:
    """What decides a sequence's logits, beside its tokens and its adapter."""
    return sequence.lease is None, sequence.adapter_start, sequence.long_rope


@dataclass(eq=False)
class _Window:
    positions: range  # of the tokens that it scores
    jobs: list[tuple[Job, Scores]]  # all of one passage
    reference: torch.Tensor | None = None  # the base's log-probabilities: [positions, vocabulary]


def score_passages(requests: Requests, base: Candidate, jobs: list[Job]) -> list[Scores]:
    scores = [Scores(job.passage) for job in jobs]
    by_passage: dict[Passage, list[tuple[Job, Scores]]] = {}
    for job, each in zip(jobs, scores, strict=True):
        if job.passage.scored:
            by_passage.setdefault(job.passage, []).append((job, each))
    most_positions = max(1, _REFERENCE_BYTES // (4 * base.vocabulary_size))
    for windows in _rounds(by_passage, most_positions):
        _score_with_base(requests, base, windows)
        _score_with_adapters(requests, base, windows)
    return scores


def _rounds(by_passage: dict[Passage, list[tuple[Job, Scores]]], most_positions: int) -> Iterator[list[_Window]]:
    windows: list[_Window] = []
    room = most_positions
    for passage, jobs in by_passage.items():
        positions = range(passage.scored[0], passage.scored[-1] + 1)
        for start in range(0, len(positions), most_positions):
            window = _Window(positions[start : start + most_positions], jobs)
            if len(window.positions) > room:
                yield windows
                windows = []
                room = most_positions
            windows.append(window)
            room -= len(window.positions)
    yield windows


def _score_with_base(requests: Requests, base: Candidate, windows: list[_Window]) -> None:
    image_token = requests.core.intake.placer.token if requests.core.intake.placer else None
    sequences = []
    places = []
    for window in windows:
        job, _ = window.jobs[0]
        own = [scores for each, scores in window.jobs if each.candidate is base]
        is_readable = all(token < base.vocabulary_size or token == image_token for token in job.passage.tokens)
        if own or (is_readable and any(each.wants_drift for each, _ in window.jobs)):
            scores = own[0] if own else Scores(job.passage)
            sequences.append(_sequence(requests, base, window, scores, is_reference=True))
            places.append(job.place)
    requests.run(sequences, places)


def _score_with_adapters(requests: Requests, base: Candidate, windows: list[_Window]) -> None:
    by_candidate: dict[Candidate, list[tuple[Sequence, str]]] = {}  # an adapter's rows run together
    for window in windows:
        for job, scores in window.jobs:
            if job.candidate is not base:
                sequence = _sequence(requests, job.candidate, window, scores, is_reference=False)
                by_candidate.setdefault(job.candidate, []).append((sequence, job.place))
    queued = [each for group in by_candidate.values() for each in group]
    requests.run([sequence for sequence, _ in queued], [place for _, place in queued])
    for window in windows:
        window.reference = None


def _sequence(
    requests: Requests, candidate: Candidate, window: _Window, scores: Scores, is_reference: bool
) -> Sequence:
    passage = scores.passage
    settings = {"max_tokens": 0, "prompt_logprobs": True, "images": passage.images}
    # Made from the whole passage, which decides where an activated LoRA starts and which RoPE is used.
    sequence = requests.sequence(candidate, passage.tokens, settings, chat=False)
    scores.computation = computation_of(sequence)
    # The logits at a position predict the token at the next, so the window's last token is never read.
    del sequence.tokens[window.positions.stop - 1 :]
    sequence.prompt_length = len(sequence.tokens)
    sequence.score_from = window.positions.start
    sequence.watch_logits = partial(_record, window, scores, is_reference)
    return sequence


def _record(window: _Window, scores: Scores, is_reference: bool, positions: range, logits: Any) -> None:
    """Runs during a step, on whatever device has the logits. `positions` are those of the tokens that they predict."""
    logprobs = torch.as_tensor(logits).float().log_softmax(-1)
    vocabulary_size = logprobs.shape[1]
    in_passage = slice(positions.start, positions.stop)
    in_window = slice(positions.start - window.positions.start, positions.stop - window.positions.start)

    # A token without a logit, such as an image's, is never among the scored.
    tokens = torch.tensor(scores.passage.tokens[in_passage], device=logprobs.device).clamp(max=vocabulary_size - 1)
    scores.logprobs[in_passage] = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    scores.likeliest[in_passage] = logits.argmax(-1).tolist()

    if is_reference:
        if window.reference is None:
            window.reference = logprobs.new_empty(len(window.positions), vocabulary_size)
        window.reference[in_window] = logprobs
        scores.divergences[in_passage] = 0
    elif window.reference is not None:
        shared = min(vocabulary_size, window.reference.shape[1])
        reference = window.reference[in_window, :shared]
        terms = (reference - logprobs[:, :shared]).mul_(reference.exp())
        scores.divergences[in_passage] = terms.sum(-1).clamp(min=0).tolist()
