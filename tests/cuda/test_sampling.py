"""The sampler for a device against the one for the host, which is held to transformers elsewhere."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lorakit.base.errors import GenerationError
from lorakit.base.settings import Sampling
from lorakit.engine import sampler
from lorakit.engine.device_sampler import Row, sample
from lorakit.engine.sampler import NO_TOKEN_FITS, NOT_FINITE

WIDTH = 40
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def request(size=WIDTH, grammar=None, seed=7, tokens=(3, 4, 4, 9, 9, 9, 11), **settings):
    fields = {"tokens": list(tokens), "prompt_length": 3, "generated": len(tokens) - 3, "vocabulary_size": size}
    return SimpleNamespace(**fields, sampling=Sampling.parse(settings), seed=seed, grammar=grammar)


def logits_of(rows, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(0, 1.5, (rows, WIDTH)).astype(np.float32)).to(DEVICE)


def only(*tokens):
    return SimpleNamespace(allowed=lambda drafts, width: np.isin(np.arange(width), np.array(tokens) + len(drafts)))


def test_a_mixed_step_chooses_as_the_host_does():
    requests = [
        request(),
        request(size=31, logprobs=True),
        request(logit_bias={5: 1.5, 9: 3.0}, repetition_penalty=1.7, top_logprobs=3),
        request(size=10, repetition_penalty=0.3, top_logprobs=20),
        request(presence_penalty=-1.0, frequency_penalty=-0.75),
        request(size=35, grammar=only(2, 20, 30), logit_bias={20: 1.0}, logprobs=True),
    ]
    rows = [Row(each, drafts) for each in requests for drafts in ((), (6,), (6, 6))]
    for seed in range(12):
        logits = (4 * logits_of(len(rows), seed)).round() / 4  # with ties
        for line, row in zip(logits, rows, strict=True):
            line[row.sequence.vocabulary_size :] = torch.nan  # a neighbour's added tokens
        for got, line, (sequence, drafts, _) in zip(sample(logits, rows), logits.cpu().numpy(), rows, strict=True):
            own = line[: sequence.vocabulary_size]
            expected = sampler.choose(own, int(own.argmax()), sequence, drafts)
            assert (got.token, list(got.top_logprobs or ())) == (expected.token, list(expected.top_logprobs or ()))
            assert got.logprob == pytest.approx(expected.logprob, abs=1e-5)
            assert got.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-5)


def test_a_prompts_token_is_scored_whatever_would_be_chosen():
    steered, logits = request(logit_bias={1: 100}, temperature=2.0, grammar=only(1), prompt_logprobs=True), logits_of(3)
    scored, beyond, chosen = sample(logits, [Row(steered, given=8), Row(steered, given=WIDTH + 2), Row(steered)])
    assert (scored.token, beyond.logprob, chosen.token) == (8, None, 1)
    assert scored.logprob == pytest.approx(float(logits[0].log_softmax(0)[8]), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 4}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.8, "min_p": 0.1}, {"top_p": 0}],
)
def test_draws_follow_the_hosts_distribution(settings):
    logits, draws = logits_of(1), 3000
    rows = [Row(request(seed=seed, temperature=1.5, **settings)) for seed in range(draws)]
    counts = Counter(choice.token for choice in sample(logits.expand(draws, -1), rows))
    weights = ((logits[0] - logits.max()) / 1.5).exp().cpu().numpy()
    expected = np.where(weights >= sampler._least_weight(weights, rows[0].sequence.sampling), weights, 0.0)
    expected /= expected.sum()
    shares = np.array([counts[token] for token in range(WIDTH)]) / draws
    assert (np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws)).all()


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    def draws(neighbours, width=30, seed=7, drafted=0):
        tokens = [[5] * (length - drafted) for length in range(8, 28)]
        rows = [Row(request(30, seed=seed, tokens=each, temperature=3.0), (5,) * drafted) for each in tokens]
        logits = logits_of(1)[:, :width].expand(len(rows) + len(neighbours), -1)
        return [choice.token for choice in sample(logits, [*map(Row, neighbours), *rows])[len(neighbours) :]]

    alone = draws([])
    assert len(set(alone)) > 5
    assert alone == draws([request(), request(temperature=1.0, top_k=3)], WIDTH) == draws([], drafted=2)
    assert alone != draws([], seed=8)


def test_a_row_that_cannot_go_on_fails_alone():
    def stuck(drafts, width):
        raise GenerationError("The grammar is stuck.")

    logits, drawn = logits_of(5), {"temperature": 1.0, "top_p": 0.5}
    logits[0, 3], logits[1, 3] = torch.nan, torch.inf
    grammars = [None, None, only(WIDTH), SimpleNamespace(allowed=stuck), only(6)]
    *failures, last = sample(logits, [Row(request(grammar=each, **drawn)) for each in grammars])
    assert failures == [NOT_FINITE, NOT_FINITE, NO_TOKEN_FITS, "The grammar is stuck."]
    assert last.token == 6
