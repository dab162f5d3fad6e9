"""Chooses the tokens of a whole step where its logits are, by the rules of `sampler.py`.

The host only queues work until it reads the results, all at once. The noise is torch's, so a seed gives other
draws than on a CPU, but it too depends on nothing but the seed and the position.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lorakit.backends.transfer import send
from lorakit.base.errors import GenerationError
from lorakit.engine.sampler import LEAST_TEMPERATURE, NO_TOKEN_FITS, NOT_FINITE
from lorakit.engine.sequence import Choice, Sequence


class Row(NamedTuple):
    sequence: Sequence
    drafts: tuple[int, ...] = ()  # those that precede the row
    given: int | None = None  # the prompt's next token, which is scored and not chosen


def sample(logits: torch.Tensor, rows: list[Row]) -> list[Choice | str]:
    """For each row its choice, or why it has none."""
    return _Step(logits, rows).results()


class _Step:
    def __init__(self, logits: torch.Tensor, rows: list[Row]) -> None:
        self._rows = rows
        self._device = logits.device
        self._refusals: dict[int, str] = {}
        self._logits = logits.float()
        # Columns beyond a row's own vocabulary are tokens that a neighbour's adapter added.
        if any(row.sequence.vocabulary_size < logits.shape[1] for row in rows):
            sizes = self._column([row.sequence.vocabulary_size for row in rows], np.int64)
            beyond = torch.arange(logits.shape[1], device=self._device) >= sizes
            self._logits = self._logits.masked_fill(beyond, -torch.inf)

    def results(self) -> list[Choice | str]:
        scores = self._mask(self._adjust())
        best, tokens = scores.max(1)
        if drawn := self._where(lambda row: row.given is None and row.sequence.sampling.temperature > 0):
            indices = self._indices(drawn)
            tokens[indices] = self._draw(scores[indices], [self._rows[index] for index in drawn])
        if any(row.given is not None for row in self._rows):
            given = self._indices([-1 if row.given is None else row.given for row in self._rows])
            tokens = torch.where(given < 0, tokens, given.clamp(max=scores.shape[1] - 1))
        # A NaN counts as the highest, so this also shows whether a row is sound.
        highest = best if scores is self._logits else self._logits.amax(1)
        columns = [highest[:, None], best[:, None], tokens[:, None], *self._logprobs(tokens)]
        table = torch.cat([column.double() for column in columns], dim=1).tolist()  # the step's only wait
        return [self._result(index, *line) for index, line in enumerate(table)]

    def _result(self, index: int, highest: float, best: float, token: float, *logprobs: float) -> Choice | str:
        row = self._rows[index]
        if not np.isfinite(highest):
            return NOT_FINITE
        if index in self._refusals or best == -np.inf:
            return self._refusals.get(index, NO_TOKEN_FITS)
        if not _is_scored(row):
            return Choice(int(token))
        count = min(row.sequence.sampling.top_logprobs, row.sequence.vocabulary_size)
        values, ids = logprobs[1:][:count], logprobs[1 + len(logprobs) // 2 :][:count]
        chosen, top = int(token) if row.given is None else row.given, dict(zip(map(int, ids), values, strict=True))
        # Mllama's image token is in prompts, and not among the logits.
        return Choice(chosen, logprobs[0] if chosen < row.sequence.vocabulary_size else None, top or None)

    def _logprobs(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        """Columns for each row's own token, then for the most likely ones, then for their ids."""
        if not any(map(_is_scored, self._rows)):
            return []
        logprobs = self._logits.log_softmax(1)
        columns = [logprobs.gather(1, tokens[:, None])]
        if count := max(row.sequence.sampling.top_logprobs for row in self._rows):
            # Not topk, whose order among ties would depend on the count that a neighbour asks for.
            columns += (each[:, :count] for each in logprobs.sort(dim=1, descending=True, stable=True))
        return columns

    def _adjust(self) -> torch.Tensor:
        """Biases, then the repetition penalty, then those that count the answer."""
        biases, repeats, counted = (self._entries(each) for each in (_biases, _repeats, _counted))
        if not (biases or repeats or counted):
            return self._logits
        scores = self._logits.clone(memory_format=torch.contiguous_format)
        flat = scores.view(-1)
        if biases:
            flat[biases[0]] += biases[1]
        if repeats:
            places, penalties = repeats
            flat[places] = torch.where(flat[places] > 0, flat[places] / penalties, flat[places] * penalties)
        if counted:
            flat[counted[0]] -= counted[1]
        return scores

    def _entries(self, values_of: Callable[[Row], dict[int, float]]) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Places in the flattened scores, and a value for each."""
        found = {index: own for index, row in enumerate(self._rows) if row.given is None and (own := values_of(row))}
        if not found:
            return None
        places = [index * self._logits.shape[1] + np.fromiter(own, np.int64) for index, own in found.items()]
        values = [np.fromiter(own.values(), np.float32) for own in found.values()]
        return send(np.concatenate(places), self._device), send(np.concatenate(values), self._device)

    def _mask(self, scores: torch.Tensor) -> torch.Tensor:
        """The grammars work on the host while the forward pass runs."""
        if not (bound := self._where(lambda row: row.given is None and row.sequence.grammar is not None)):
            return scores
        allowed = np.zeros((len(bound), scores.shape[1]), np.bool_)
        for line, index in zip(allowed, bound, strict=True):
            sequence, drafts, _ = self._rows[index]
            assert sequence.grammar
            try:
                line[: sequence.vocabulary_size] = sequence.grammar.allowed(drafts, sequence.vocabulary_size)
            except GenerationError as error:  # which matters only if the drafts before the row are kept
                self._refusals[index] = str(error)
        indices = self._indices(bound)
        return scores.index_copy(0, indices, scores[indices].masked_fill(~send(allowed, self._device), -torch.inf))

    def _draw(self, scores: torch.Tensor, rows: list[Row]) -> torch.Tensor:
        temperatures = self._column([max(row.sequence.sampling.temperature, LEAST_TEMPERATURE) for row in rows])
        weights = ((scores - scores.amax(1, keepdim=True)) / temperatures).exp()
        noise, generator = torch.ones_like(weights), torch.Generator(self._device)
        for line, (sequence, drafts, _) in zip(noise, rows, strict=True):
            entropy = np.random.SeedSequence([len(sequence.tokens) + len(drafts), sequence.seed])
            generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))
            line[: sequence.vocabulary_size].exponential_(generator=generator)
        return torch.where(weights >= self._least_weights(weights, rows), noise / weights, torch.inf).argmin(1)

    def _least_weights(self, weights: torch.Tensor, rows: list[Row]) -> torch.Tensor:
        """What top_k, top_p and min_p leave of each row, whose highest weight is 1."""
        settings, width = [row.sequence.sampling for row in rows], weights.shape[1]
        least = self._column([max(each.min_p, torch.finfo(torch.float32).tiny) for each in settings])
        if not any(each.top_k > 0 or each.top_p < 1 for each in settings):
            return least
        ordered = weights.sort(dim=1, descending=True).values
        last = self._column(
            [min(each.top_k, width) - 1 if each.top_k > 0 else width - 1 for each in settings], np.int64
        )
        mass = ordered.cumsum(1, dtype=torch.float64)
        share = self._column([each.top_p for each in settings], np.float64)
        enough = (mass < share * mass.gather(1, last)).sum(1, keepdim=True).minimum(last)
        return least.maximum(ordered.gather(1, torch.where(share < 1, enough, last)))

    def _where(self, condition: Callable[[Row], bool]) -> list[int]:
        return [index for index, row in enumerate(self._rows) if condition(row)]

    def _indices(self, values: list[int]) -> torch.Tensor:
        return send(values, self._device, np.int64)

    def _column(self, values: list[int] | list[float], dtype: type = np.float32) -> torch.Tensor:
        return send(values, self._device, dtype)[:, None]


def _is_scored(row: Row) -> bool:
    return row.given is not None or row.sequence.sampling.logprobs


def _biases(row: Row) -> dict[int, float]:
    return dict(row.sequence.sampling.logit_bias)


def _repeats(row: Row) -> dict[int, float]:
    sequence = row.sequence
    if (penalty := sequence.sampling.repetition_penalty) == 1:
        return {}
    return {token: penalty for token in {*sequence.tokens, *row.drafts} if token < sequence.vocabulary_size}


def _counted(row: Row) -> dict[int, float]:
    sequence, sampling = row.sequence, row.sequence.sampling
    if not (sampling.presence_penalty or sampling.frequency_penalty):
        return {}
    counts = Counter([*sequence.tokens[sequence.prompt_length :], *row.drafts])
    return {token: sampling.presence_penalty + sampling.frequency_penalty * count for token, count in counts.items()}
