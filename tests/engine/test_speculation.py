"""Speculation changes no bit of an answer. Each test shows that drafts were made."""

import random
import shutil

import pytest
import tiny
from rich.console import Console

from lorakit import Engine, LorakitError, Request
from lorakit.engine.speculation.costs import StepCosts
from lorakit.engine.speculation.ngram import _NgramIndex

pytestmark = pytest.mark.usefixtures("compiled")

LONG = {"max_tokens": 60, "ignore_eos": True, "logprobs": True}
# Few tokens are likely, so runs of them repeat.
REPETITIVE = {"logit_bias": dict.fromkeys(range(70, 74), 8.0)}


@pytest.fixture(params=["ngram", "model"])
def drafter(request, draft_model):
    return draft_model if request.param == "model" else "ngram"


def totals(engine):
    drafts = engine.stats()["drafts"].values()
    return sum(each["accepted"] for each in drafts), sum(each["proposed"] for each in drafts)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [None, 1, 5, 20])
def test_answers_have_the_same_bits(make_engine, drafter, dtype, length):
    requests = [
        Request(tiny.tokens(20), adapter="plain", prompt_logprobs=True, top_logprobs=2),
        Request(tiny.tokens(33, 1), temperature=0.8, top_p=0.9, seed=3, adapter={"wide": 0.5, "narrow": 1}),
        Request(tiny.tokens(5, 2), presence_penalty=0.4, frequency_penalty=0.05, repetition_penalty=1.1),
    ]
    engine = make_engine(dtype=dtype, speculative=drafter, speculative_tokens=length, kv_cache_tokens=176)
    expected = make_engine(dtype=dtype).generate(requests, **LONG, **REPETITIVE)
    for _ in range(2):  # the second time on cached prefixes
        completions = engine.generate(requests, **LONG, **REPETITIVE)
        assert [tiny.essence(done) for done in completions] == [tiny.essence(done) for done in expected]
    assert completions[0].top_logprobs == expected[0].top_logprobs
    assert min(engine.stats()["preemptions"], completions[1].cached_tokens) > 0
    assert length is None or 0 < totals(engine)[0] < totals(engine)[1]
    tiny.assert_nothing_held(engine)


def test_a_sliding_window(make_engine, tmp_path):
    model = tiny.make_model(tmp_path, "mistral", sliding_window=8)
    engine = make_engine(model, speculative="ngram", speculative_tokens=12)
    answers = (each.generate(tiny.TEXT, **LONG, **REPETITIVE) for each in (engine, make_engine(model)))
    assert tiny.essence(next(answers)) == tiny.essence(next(answers))
    assert 0 < totals(engine)[0] < totals(engine)[1]


def test_the_model_as_its_own_draft_is_always_right_even_when_sampling(make_engine, model):
    engine = make_engine(speculative=model, speculative_tokens=4)
    engine.generate(tiny.TEXT, temperature=1.0, seed=1, frequency_penalty=0.5, **LONG)
    assert (totals(engine), engine.stats()["steps"]) == ((47, 47), 13)


def test_a_draft_model_that_doubts_its_guess_makes_no_more(make_engine, model):
    engine, drafts = make_engine(speculative=model), []
    engine._core.driver.stepper.speculator._costs.best_lengths = lambda rows, room, offers: dict.fromkeys(offers, 5)
    engine.on("draft", drafts.append)
    completion = engine.generate(tiny.TEXT, **LONG)
    doubted = [event for event in drafts if completion.logprobs[event.position - completion.prompt_tokens] < -1.3]
    assert {event.proposed for event in doubted} == {1}


def test_a_stop_inside_an_accepted_run_cuts_it_there(make_engine, engine, model):
    speculating = make_engine(speculative=model, speculative_tokens=20)
    letters = {"logit_bias": dict.fromkeys(range(66, 92), 30.0), "logprobs": True, "presence_penalty": 20}
    text = engine.generate("Hello", max_tokens=12, **letters).text
    for settings in ({"stop": text[6:8]}, {"max_tokens": 7}, {"logit_bias": {70: 60, 71: 60, 72: 60, tiny.END: 50}}):
        deltas = list(speculating.generate("Hello", stream=True, **letters | settings))
        expected = engine.generate("Hello", **letters | settings)
        assert tiny.essence(deltas[-1].completion) == tiny.essence(expected)
        assert (len(deltas), "".join(delta.text for delta in deltas)) == (2, expected.text)
        assert len(expected.token_ids) > 2


def test_a_paired_adapter_guesses_better(make_engine, model, adapters):
    engine = make_engine(speculative=model, speculative_tokens=3, draft_adapters={"wide": adapters["wide"]})
    engine.load_adapter("narrow", adapters["narrow"], draft=adapters["narrow"])
    engine.generate([Request(tiny.TEXT, adapter=name) for name in adapters], **LONG)
    drafts = engine.stats()["drafts"]
    assert [drafts[name]["accepted"] == drafts[name]["proposed"] for name in adapters] == [False, True, True]
    with pytest.raises(LorakitError, match="needs a draft model"):
        make_engine().load_adapter("a", adapters["wide"], draft=adapters["wide"])
    with pytest.raises(LorakitError, match="Did you mean 'wide'"):
        make_engine(speculative=model, draft_adapters={"wid": adapters["wide"]})


def test_an_adapter_of_the_directory_keeps_its_pair_when_unloaded(make_engine, model, adapters, tmp_path):
    pairs = {"wide": shutil.copytree(adapters["wide"], tmp_path / "wide")}
    engine = make_engine(
        speculative=model, speculative_tokens=3, adapters={}, adapter_dir=tmp_path, draft_adapters=pairs
    )
    for _ in range(2):
        engine.unload_adapter("wide")
        engine.generate(tiny.TEXT, adapter="wide", **LONG)
        drafts = engine.stats()["drafts"]["wide"]
        assert drafts["accepted"] == drafts["proposed"] > 0


def test_the_draft_model_has_a_prefix_cache_of_its_own(make_engine, draft_model, before_forward):
    engine, rows = make_engine(speculative=draft_model, speculative_tokens=2, max_batch_tokens=32), []
    engine.generate(tiny.tokens(100), max_tokens=4, ignore_eos=True)
    before_forward(lambda batch: rows.append(len(batch.token_ids)))
    engine.generate(tiny.tokens(100), max_tokens=4, ignore_eos=True)
    assert rows[:2] == [4, 5]


@pytest.mark.parametrize("config", [{"vocab_size": 320}, {"max_position_embeddings": 64}], ids=str)
def test_a_padded_or_shorter_draft_model_is_fine_either_way_round(make_engine, model, tmp_path, config):
    other = tiny.make_model(tmp_path, **config)
    for main, draft in ((model, other), (other, model)):
        engine = make_engine(main, speculative=draft, speculative_tokens=9)
        answers = [each.generate("Hello", temperature=2.0, seed=0, **LONG) for each in (engine, make_engine(main))]
        assert tiny.essence(answers[0]) == tiny.essence(answers[1])
        assert totals(engine)[1] > 0


def test_another_vocabulary_is_refused(model, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<other>"])
    tokenizer.save_pretrained(tiny.make_model(tmp_path, vocab_size=320))
    with pytest.raises(LorakitError, match="different vocabularies"):
        Engine(model, speculative=tmp_path)


def test_a_guess_that_overflows_harms_nothing(make_engine, tmp_path):
    model = tiny.make_model(tmp_path)
    settings = {"logit_bias": {5: 100}, "max_tokens": 6, "logprobs": True}
    expected = make_engine(model).generate([5, 5], **settings)

    def poison(tensors):
        tensors["model.embed_tokens.weight"][9] = float("nan")
        return tensors

    tiny.edit_tensors(model / "model.safetensors", poison)
    engine = make_engine(model, speculative="ngram", speculative_tokens=2)
    engine._core.driver.stepper.speculator.drafter.propose = lambda lengths, may_stop_early: dict.fromkeys(
        lengths, (9,)
    )
    assert tiny.essence(engine.generate([5, 5], **settings)) == tiny.essence(expected)
    assert totals(engine) == (0, 0)


def test_drafting_stops_where_guesses_fail_and_in_a_full_batch(make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "observe_step", lambda *arguments: None)  # so that no clock decides the test
    monkeypatch.setattr(StepCosts, "observe_drafting", lambda *arguments: None)
    stranger = make_engine(speculative=tiny.make_model(tmp_path, hidden_size=24, num_hidden_layers=1))
    stranger.generate("Hello", max_tokens=300, ignore_eos=True)
    assert 0 < totals(stranger)[1] < 30
    engine = make_engine(speculative="ngram")
    engine.generate([[5] * 9] * 16, logit_bias={5: 100}, max_tokens=20)
    assert totals(engine) == (0, 0)
    engine.generate([5] * 9, logit_bias={5: 100}, max_tokens=100)
    assert totals(engine)[0] > 85


@pytest.mark.parametrize("knee", [1.5, 12.0])
def test_the_cost_of_rows_is_learnt_through_noise_and_drift(knee):
    generator, costs = random.Random(0), StepCosts(0.0)
    for step in range(400):
        rows = generator.choice([1, 1, 2, 4, 8])
        costs.observe_step(rows, (1 + step / 200) * generator.uniform(0.9, 1.1) * (1 + (rows / knee) ** 2) ** 0.5)
    assert costs.knee == pytest.approx(knee, rel=0.25)


def test_the_index_reads_a_fixed_number_of_tokens_for_each_new_one():
    class Counting(list):
        read = 0

        def __getitem__(self, where):
            self.read += len(part := super().__getitem__(where))
            return part

    reads = []
    for length in (20, 5000):
        tokens, index = Counting(tiny.tokens(length)), _NgramIndex()
        index.catch_up(tokens)
        tokens.read = 0
        tokens.append(5)
        index.catch_up(tokens)
        reads.append(tokens.read)
    assert reads[0] == reads[1] > 0


def test_drafts_show_in_events_explanations_and_views(make_engine, model, adapters):
    engine = make_engine(speculative=model, speculative_tokens=4, draft_adapters={"wide": adapters["wide"]})
    with engine.trace() as trace:
        completion = engine.generate("Hello", adapter="wide", logit_bias={70: 100}, max_tokens=11)
    drafts = [event for event in trace.events if event.kind == "draft"]
    assert [(event.position - completion.prompt_tokens, event.accepted) for event in drafts] == [(1, 4), (6, 4)]
    assert completion.drafted == [1, 2, 3, 4, 6, 7, 8, 9]
    assert completion._repr_html_().count("<u ") == 8
    assert "10 tokens in 2 steps" in trace.explain(completion)
    with (console := Console(width=200)).capture() as printed:
        console.print(trace)
    for text in (trace.explain(completion), trace._repr_html_(), printed.get()):
        assert "8 of 8 drafted tokens accepted" in text


def test_the_default_pool_leaves_room_for_the_draft_models(make_engine, model, monkeypatch):
    monkeypatch.setattr("lorakit.backends.devices.available_memory", lambda: 4 * 384 * 4096)  # 384 bytes a token
    assert [make_engine(speculative=draft).stats()["kv_cache_tokens"] for draft in ("off", model)] == [4096, 2048]
