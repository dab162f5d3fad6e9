"""Models that the paged cache cannot serve, on transformers' own cache."""

import gc
import weakref

import model_type_checks
import openai
import pytest
import tiny
import tiny_types
import torch
from peft import LoraConfig, get_peft_model

from lorakit import LorakitError, LorakitWarning, Request
from lorakit.cli.adapters.verification import compare_with_peft
from lorakit.lora.source import open_source
from lorakit.models.foreign.own_cache import OwnCacheRunner

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("ignore:.*transformers' own layers"),
]

ONE_BY_ONE = "requests are computed one by one, without prefix caching or speculation.$"
# Each stands for one way to go on from a cache. `make test-model-types` tries all the others.
TYPES = {
    "bloom": ONE_BY_ONE,
    "deepseek_v3": ONE_BY_ONE,
    "jamba": "A prompt is computed in one step",
    "openai-gpt": "each token computes the whole text",
}


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    return tiny_types.make_model(tmp_path_factory.mktemp("mamba"), "mamba")


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return tiny_types.make_model(tmp_path_factory.mktemp("bloom"), "bloom")


@pytest.fixture
def live_caches(monkeypatch):
    """Counts transformers' caches that a sequence has had and that are still in memory."""
    caches = weakref.WeakSet()
    run = OwnCacheRunner.run

    def watched(self, ops, batch):
        yield from run(self, ops, batch)
        caches.update(span.own_cache.contents.cache for span in batch.spans)

    monkeypatch.setattr(OwnCacheRunner, "run", watched)
    gc.disable()  # the memory has to come back at once
    yield lambda: len(caches)
    gc.enable()


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.filterwarnings("ignore:An adapter's LoRA has no effect")
def test_it_equals_peft_and_says_once_what_it_loses(make_engine, tmp_path, model_type):
    model = tiny_types.make_model(tmp_path / "model", model_type)
    with pytest.warns(LorakitWarning, match=TYPES[model_type]) as said:
        engine = make_engine(model, max_batch_tokens=model_type_checks.CHUNK, speculative="ngram")
    assert [each.category for each in said].count(LorakitWarning) == 1
    model_type_checks.assert_equals_peft(engine, model_type_checks.load_adapters(engine, model, tmp_path))
    assert engine.generate(tiny.tokens(45), max_tokens=1).cached_tokens == 0
    assert (engine.stats()["backend"], engine.stats()["speculative"]) == ("reference", "off")


def test_rounding_does_not_hide_that_mamba_drops_its_state_between_chunks(make_engine, mamba):
    with pytest.warns(LorakitWarning, match="A prompt is computed in one step"):
        make_engine(mamba, dtype="bfloat16")


def test_a_projection_whose_weight_is_read_directly_is_treated_as_in_peft(make_engine, mamba, tmp_path):
    engine = make_engine(mamba)
    both = tiny.make_adapter(mamba, tmp_path / "both", target_modules=["in_proj", "dt_proj"], use_dora=True, bias="all")
    with pytest.warns(LorakitWarning, match=r"no effect on 2 of its modules: .*mixer\.dt_proj"):
        engine.load_adapter("both", both)
    saved = tiny.make_adapter(mamba, tmp_path / "saved", target_modules=["x_proj"], modules_to_save=["dt_proj"])
    engine.load_adapter("saved", saved)
    for name, folder in (("both", both), ("saved", saved), (None, None)):
        tiny.assert_equals_peft(engine.generate(tiny.tokens(20), adapter=name, **tiny.SCORED), mamba, folder)

    with pytest.raises(LorakitError, match=r"it does nothing: the model reads the weight of .*dt_proj"):
        engine.load_adapter("alone", tiny.make_adapter(mamba, tmp_path / "alone", target_modules=["dt_proj"]))
    # Training leaves lora_B at zero there, so there is nothing to warn of.
    engine.load_adapter(
        "trained", get_peft_model(tiny.oracle(mamba), LoraConfig(target_modules=["in_proj", "dt_proj"]))
    )


def test_a_cache_is_freed_when_its_request_ends_or_is_cancelled_or_preempted(make_engine, bloom, live_caches):
    engine = make_engine(bloom, kv_cache_tokens=64)
    stream = engine.generate(tiny.tokens(20), max_tokens=40, ignore_eos=True, stream=True)
    next(stream)
    assert live_caches() == 1
    stream.close()
    assert live_caches() == 0

    excess = []
    engine.on("*", lambda event: excess.append(live_caches() - engine.stats()["requests_running"]))
    completions = engine.generate([tiny.tokens(15, seed) for seed in range(4)], **tiny.SCORED)
    assert engine.stats()["preemptions"] > 0
    assert max(excess) == 0
    for completion in completions:
        tiny.assert_equals_peft(completion, bloom)
    assert live_caches() == 0
    tiny.assert_nothing_held(engine)


@pytest.mark.parametrize("model_type", ["bloom", "mamba"])
def test_activated_lora_and_added_tokens_share_a_batch(make_engine, request, tmp_path, model_type):
    model = request.getfixturevalue(model_type)
    targets = ["dense"] if model_type == "bloom" else ["in_proj"]
    activated = tiny.make_adapter(model, tmp_path / "a", target_modules=targets, alora_invocation_tokens=[7, 8])
    tuned = tiny.make_tuned(tiny.oracle(model, vocabulary=303), target_modules=targets)
    tuned.save_pretrained(tmp_path / "b", save_embedding_layers=True)
    engine = make_engine(model, adapters={"activated": activated, "wider": tmp_path / "b"}, max_batch_tokens=23)
    prompt = [*range(20, 50), 7, 8, 60]
    requests = [Request(prompt, adapter="activated"), Request([5, 302, 9], adapter="wider"), Request(prompt)]
    first, second, third = engine.generate(requests, **tiny.SCORED)
    tiny.assert_equals_peft(first, model, activated)
    assert tiny.distance(second, tuned) < 1e-3
    tiny.assert_equals_peft(third, model)


def test_grammars_copies_embeddings_and_traces_work(make_engine, mamba):
    engine = make_engine(mamba, max_batch_tokens=23)
    with engine.trace() as trace:
        answers = engine.generate("The dog", choice=["fox", "sun"], n=3, temperature=1.0, seed=4)
    assert [answer.text in ("fox", "sun") for answer in answers] == [True] * 3
    assert "prefix caching" in str(trace.explain(answers[0].id)).lower()

    prompt = tiny.tokens(50)
    hidden = tiny.oracle(mamba).backbone(input_ids=torch.tensor([prompt])).last_hidden_state[0].detach().mean(0)
    assert engine.embed([prompt], pooling="mean")[0] == pytest.approx((hidden / hidden.norm()).numpy(), abs=1e-4)


def test_speculation_that_is_asked_for_is_refused_by_name(make_engine, bloom, model):
    with pytest.raises(LorakitError, match=r"speculative_tokens cannot be used: .* own cache"):
        make_engine(bloom, speculative="ngram", speculative_tokens=3)
    with pytest.raises(LorakitError, match=r"speculative cannot be used: .* own cache"):
        make_engine(bloom, speculative=model)
    with pytest.raises(LorakitError, match="cannot draft: it runs on transformers' own cache"):
        make_engine(speculative=bloom)


def test_the_server_streams_its_answer(make_engine, bloom):
    engine = make_engine(bloom)
    with engine.serve(port=0) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        chunks = client.completions.create(
            model=engine.model, prompt="The dog", max_tokens=9, temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == engine.generate("The dog", max_tokens=9).text


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_verify_agrees_with_peft(mamba, tmp_path, quantize):
    adapter = tiny.make_adapter(mamba, tmp_path, target_modules=["in_proj", "x_proj"])
    report = compare_with_peft(open_source(adapter), None, ["The quick brown fox"], 1e-3, False, quantize, None)
    assert report["ok"], report["verdict"]
