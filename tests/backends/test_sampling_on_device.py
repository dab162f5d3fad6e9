"""The sampler for a device against the one for the host, which is held to transformers elsewhere."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lorakit.backends.sampling import on_device, on_host
from lorakit.backends.sampling.on_device import sample_rows
from lorakit.backends.sampling.plan import NO_TOKEN_FITS, NOT_FINITE, LogitRow, RequestPlan
from lorakit.base.errors import GenerationError
from lorakit.base.settings import Sampling

WIDTH = 40
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def request(size=WIDTH, grammar=None, seed=7, tokens=(3, 4, 4, 9, 9, 9, 11), drafts=(), **settings):
    positions = range(len(tokens), len(tokens) + len(drafts) + 1)
    return RequestPlan(Sampling.parse(settings), seed, tokens, 3, frozenset(), size, positions, drafts, grammar)


def row_of(request, drafts=(), given=None):
    return LogitRow(request, len(request.tokens) + len(drafts), drafts, given)


def logits_of(rows, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(0, 1.5, (rows, WIDTH)).astype(np.float32)).to(DEVICE)


def only(*tokens):
    return lambda drafts, width: np.isin(np.arange(width), np.array(tokens) + len(drafts))


def mixed_rows(**settings):
    requests = [
        request(**settings),
        request(size=31, logprobs=True, **settings),
        request(logit_bias={5: 1.5, 9: 3.0}, repetition_penalty=1.7, top_logprobs=3, **settings),
        request(size=10, repetition_penalty=0.3, top_logprobs=20, **settings),
        request(presence_penalty=-1.0, frequency_penalty=-0.75, **settings),
        request(size=35, grammar=only(2, 20, 30), logit_bias={20: 1.0}, logprobs=True, **settings),
    ]
    return [row_of(each, drafts) for each in requests for drafts in ((), (6,), (6, 6))]


def test_a_mixed_step_chooses_as_the_host_does():
    rows = mixed_rows()
    for seed in range(12):
        logits = (4 * logits_of(len(rows), seed)).round() / 4  # with ties
        for line, row in zip(logits, rows, strict=True):
            line[row.request.vocabulary_size :] = torch.nan  # a neighbour's added tokens
        for got, line, row in zip(sample_rows(logits, rows), logits.cpu().numpy(), rows, strict=True):
            expected = on_host.sample_row(row, line[: row.request.vocabulary_size])
            assert (got.token, list(got.top_logprobs or ())) == (expected.token, list(expected.top_logprobs or ()))
            assert got.logprob == pytest.approx(expected.logprob, abs=1e-5)
            assert got.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-5)


@pytest.mark.parametrize("filters", [{}, {"temperature": 0.7}, {"temperature": 1.3, "top_k": 9, "top_p": 0.8}])
def test_processed_logprobs_are_the_hosts(filters):
    settings = {"logprobs_mode": "processed_logprobs", "top_logprobs": WIDTH, "logit_bias": {5: 1.5}, **filters}
    requests = [request(**settings), request(logprobs=True), request(size=35, grammar=only(2, 20, 30), **settings)]
    rows = [row_of(each) for each in requests]
    logits = logits_of(len(rows))
    for got, line, row in zip(sample_rows(logits, rows), logits.cpu().numpy(), rows, strict=True):
        expected = on_host.sample_row(row, line[: row.request.vocabulary_size])
        assert got.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-5)
        assert got.top_logprobs is None or got.top_logprobs[got.token] == got.logprob


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_min_tokens_bars_end_tokens_unless_nothing_else_fits(temperature):
    eager = request(min_tokens=5, logit_bias={8: 100, 12: 50}, temperature=temperature)  # it has 4 tokens
    cornered = request(min_tokens=5, grammar=only(8), temperature=temperature)
    eager.end_tokens = cornered.end_tokens = frozenset({8, WIDTH + 1})
    rows = [row_of(eager), row_of(eager, drafts=(6,)), row_of(cornered)]
    logits = logits_of(len(rows))
    assert [each.token for each in sample_rows(logits, rows)] == [12, 8, 8]
    assert [each.token for each in map(on_host.sample_row, rows, logits.cpu().numpy())] == [12, 8, 8]


def test_slices_bound_the_memory_and_change_no_result(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.ndim == 2]
            self.elements = max([self.elements, *(each.numel() for each in tensors)])
            return result

    rows = mixed_rows(temperature=1.5, top_p=0.9)
    logits = logits_of(len(rows)).bfloat16()
    whole = sample_rows(logits, rows)
    monkeypatch.setattr(on_device, "_SLICE_LOGITS", 4 * WIDTH + 1)
    with Largest() as largest:
        assert sample_rows(logits, rows) == whole
    assert largest.elements == 4 * WIDTH


def test_a_prompts_token_is_scored_whatever_would_be_chosen():
    steered, logits = request(logit_bias={1: 100}, temperature=2.0, grammar=only(1), prompt_logprobs=True), logits_of(3)
    rows = [row_of(steered, given=8), row_of(steered, given=WIDTH + 2), row_of(steered)]
    scored, beyond, chosen = sample_rows(logits, rows)
    assert (scored.token, beyond.logprob, chosen.token) == (8, None, 1)
    assert scored.logprob == pytest.approx(float(logits[0].log_softmax(0)[8]), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 4}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.8, "min_p": 0.1}, {"top_p": 0}],
)
def test_draws_follow_the_hosts_distribution(settings):
    logits, draws = logits_of(1), 3000
    rows = [row_of(request(seed=seed, temperature=1.5, **settings)) for seed in range(draws)]
    counts = Counter(choice.token for choice in sample_rows(logits.expand(draws, -1), rows))
    weights = ((logits[0] - logits.max()) / 1.5).exp().cpu().numpy()
    expected = np.where(weights >= on_host._least_weight(weights, rows[0].request.settings), weights, 0.0)
    expected /= expected.sum()
    shares = np.array([counts[token] for token in range(WIDTH)]) / draws
    assert (np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws)).all()


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    def draws(neighbours, width=30, seed=7, drafted=0):
        tokens = [[5] * (length - drafted) for length in range(8, 28)]
        rows = [row_of(request(30, seed=seed, tokens=each, temperature=3.0), (5,) * drafted) for each in tokens]
        logits = logits_of(1)[:, :width].expand(len(rows) + len(neighbours), -1)
        return [choice.token for choice in sample_rows(logits, [*map(row_of, neighbours), *rows])[len(neighbours) :]]

    alone = draws([])
    assert len(set(alone)) > 5
    assert alone == draws([request(), request(temperature=1.0, top_k=3)], WIDTH) == draws([], drafted=2)
    assert alone != draws([], seed=8)


@pytest.fixture(params=["host", "device"])
def sample(request):
    if request.param == "host":
        return lambda logits, plan: on_host.sample(logits.cpu().numpy(), plan)
    return on_device.sample


def test_a_request_that_cannot_go_on_fails_alone(sample):
    def stuck(drafts, width):
        raise GenerationError("The grammar is stuck.")

    logits, drawn = logits_of(5), {"temperature": 1.0, "top_p": 0.5}
    logits[0, 3], logits[1, 3] = torch.nan, torch.inf
    *failures, last = sample(
        logits, [request(grammar=each, **drawn) for each in (None, None, only(WIDTH), stuck, only(6))]
    )
    assert [str(each.error) for each in failures] == [NOT_FINITE, NOT_FINITE, NO_TOKEN_FITS, "The grammar is stuck."]
    assert (last.error, last.choices[0].token) == (None, 6)


def test_rows_after_a_wrong_draft_do_not_count(sample):
    logits = torch.zeros(5, WIDTH, device=DEVICE)
    logits[[0, 1, 4], [6, 8, 2]] = 1.0
    logits[2:4] = torch.nan
    drafted, neighbour = sample(logits, [request(drafts=(6, 7, 7)), request()])
    assert ([choice.token for choice in drafted.choices], drafted.error) == ([6, 8], None)
    assert neighbour.choices[0].token == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("magnitude", [1.0, 1e30, 3e38])
def test_no_allowed_extreme_fails_a_request_or_breaks_its_grammar(sample, magnitude):
    extremes = {
        "repetition_penalty": (1e-9, 1e9),
        "presence_penalty": (-1e9, 1e9),
        "frequency_penalty": (-1e9, 1e9),
        "logit_bias": ({4: -1e9, 9: 1e9}, {4: 1e9, 9: -1e9}),
        "temperature": (0, 1e-300, 100),
        "top_p": (0, 0.5, 1),
        "top_k": (0, 2, 2**31 - 1),
        "grammar": (None, only(9, 11)),
    }
    plan = [request(**dict(zip(extremes, values, strict=True))) for values in product(*extremes.values())]
    logits = logits_of(len(plan)).tanh() * magnitude
    with np.errstate(all="raise"):
        results = sample(logits, plan)
    for each, result in zip(plan, results, strict=True):
        assert result.error is None
        assert result.choices[0].token in ((9, 11) if each.allowed_tokens else range(WIDTH))


def test_a_score_that_a_penalty_overflows_still_wins(sample):
    logits = logits_of(1).abs() * 1e30
    logits[0, [3, 4, 11]] *= -1  # of the tokens that it has seen, only 9 stays positive
    (result,) = sample(logits, [request(repetition_penalty=1e-9, temperature=1.0, top_p=0.9)])
    assert result.choices[0].token == 9
