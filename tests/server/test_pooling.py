"""/classify and /v1/embeddings give what the engine gives in Python."""

import asyncio
import pickle
from contextlib import closing

import numpy as np
import openai
import pytest
import tiny
from tiny_tasks import LABELS, TEXTS, classifier_base, embedding_oracle

from lorakit.replicas.follower import Follower
from lorakit.server.options import ServerOptions
from lorakit.server.service.protocol import Job

CHAT = [{"role": "user", "content": "A fox?"}, {"role": "assistant", "content": "A dog."}]


@pytest.fixture
def served(serve, make_engine, adapters, task_adapters):
    return serve(make_engine(adapters={"plain": adapters["plain"]}, adapter_dir=task_adapters["mood"].parent))


def test_the_openai_package_gets_the_engines_embeddings(served):
    create = served.openai.embeddings.create
    expected = served.engine.embed(TEXTS, adapter="search")
    ids = [served.engine.tokenizer.encode(text) for text in TEXTS]
    # Left out, the format is base64, which the package decodes.
    for given in ({"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids, "user": "me"}):
        reply = create(model="search", **given)
        assert [(each.index, each.object) for each in reply.data] == [(index, "embedding") for index in range(4)]
        assert np.array([each.embedding for each in reply.data]) == pytest.approx(expected, abs=1e-6)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))

    (short,) = create(model="search", input=ids[1], dimensions=8, extra_body={"pooling": "mean"}).data
    expected = served.engine.embed(TEXTS[1], adapter="search", dimensions=8, pooling="mean")
    assert short.embedding == pytest.approx(expected[0], abs=1e-6)
    assert len(create(model="search", input=["x"] * 300).data) == 300
    with pytest.raises(openai.BadRequestError, match="'plain' is for generating") as refusal:
        create(model="plain", input="x")
    assert refusal.value.code == "wrong_task"
    tiny.assert_nothing_held(served.engine)


def test_classify_has_vllms_shape(served):
    reply = served.post("/classify", {"model": "mood", "input": TEXTS}).json()
    assert (reply["object"], reply["model"], reply["usage"]["completion_tokens"]) == ("list", "mood", 0)
    for index, expected in enumerate(served.engine.classify(TEXTS, adapter="mood")):
        assert reply["data"][index] == {
            "index": index,
            "label": expected.label,
            "probs": pytest.approx(list(expected.scores.values()), abs=1e-5),
            "num_classes": 3,
            "labels": LABELS,
            "logits": pytest.approx(expected.logits, abs=1e-5),
        }
    (reward,) = served.post("/classify", {"model": "reward", "messages": CHAT, "use_activation": False}).json()["data"]
    assert reward["probs"] == pytest.approx(served.engine.classify(CHAT, adapter="reward")[0].logits, abs=1e-5)


def test_the_list_of_models_says_what_each_is_for(served):
    tasks = {model.id: model.task for model in served.openai.models.list()}
    expected = {"plain": "generate", "mood": "classify", "reward": "classify", "search": "embed"}
    assert tasks == {served.engine.model: "generate", **expected}
    assert served.engine.stats()["adapters_resident"] == 1
    assert {name: served.engine.task_of(name) for name in expected} == expected
    assert served.engine.task_of("base") == "generate"


def test_bad_requests_are_refused(served):
    for path, body, status, cause in [
        ("/classify", {"model": "search", "input": "x"}, 400, "'search' is an embedding model"),
        ("/classify", {"input": "x"}, 400, "Name an adapter"),
        ("/classify", {"model": "mod", "input": "x"}, 404, "Did you mean 'mood'"),
        ("/classify", {"model": "mood"}, 400, "either input or messages"),
        ("/classify", {"model": "mood", "input": "x", "messages": CHAT}, 400, "either input or messages"),
        ("/classify", {"model": "mood", "input": "x", "add_special_tokens": False}, 400, "add_special_tokens"),
        ("/v1/embeddings", {"model": "mood", "input": "x"}, 400, "'mood' is a classifier"),
        ("/v1/embeddings", {"input": []}, 400, "input is empty"),
        ("/v1/embeddings", {"input": ["x", ""]}, 400, "Item 1"),
        ("/v1/embeddings", {"input": ["x"] * 2049}, 400, "limit is 2048"),
        ("/v1/embeddings", {"input": "x" * 2000}, 400, "context_length_exceeded"),
        ("/v1/embeddings", {"input": "x", "prompt": "x" * 70_000, "truncate_prompt_tokens": 2}, 400, "at most 65536"),
        ("/v1/embeddings", {"input": "x", "dimensions": 0}, 400, "dimensions must be at least 1"),
        ("/v1/embeddings", {"input": "x", "encoding_format": "hex"}, 400, "encoding_format"),
        ("/v1/chat/completions", {"model": "mood", "messages": CHAT[:1]}, 400, "/classify"),
        ("/v1/completions", {"model": "search", "prompt": "x", "stream": True}, 400, "/v1/embeddings"),
        ("/v1/responses", {"model": "mood", "input": "x"}, 400, "'mood' is a classifier"),
        ("/v1/messages", {"model": "mood", "messages": CHAT[:1], "max_tokens": 1}, 400, "'mood' is a classifier"),
        ("/generate", {"inputs": "x", "parameters": {"adapter_id": "mood"}}, 422, "'mood' is a classifier"),
    ]:
        reply = served.post(path, body)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text


def test_the_tokens_of_a_request_are_limited_with_their_prompts(served, monkeypatch):
    monkeypatch.setattr("lorakit.server.limits.MOST_TOKENS_IN_TEXTS", 30)
    for body in ({"input": ["x"] * 30}, {"input": "x" * 40}):
        assert served.post("/v1/embeddings", body).status_code == 200
    refusal = served.post("/v1/embeddings", {"input": ["x"] * 30, "prompt": "x" * 9})
    assert (refusal.status_code, "The first 4 texts have 40 tokens" in refusal.text) == (400, True)
    tiny.assert_nothing_held(served.engine)


@pytest.mark.parametrize("path", ["/classify", "/v1/embeddings"])
def test_health_probes_a_model_that_cannot_generate(serve, make_engine, model, tmp_path, monkeypatch, path):
    whole = classifier_base(model) if path == "/classify" else embedding_oracle(model)
    whole.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    served = serve(make_engine(tmp_path, adapters=None))
    with monkeypatch.context() as broken:
        broken.setattr("lorakit.models.decoder.Decoder.logits_and_hidden", lambda *arguments: 1 / 0)
        assert served.post(path, {"input": "x"}).status_code == 500
        assert served.http.get("/health").status_code == 503
    assert served.http.get("/health").status_code == 200


def test_a_replicas_results_can_be_sent_to_the_gateway(make_task_engine):
    engine = make_task_engine()

    async def results(service, task, model):
        job = pickle.loads(pickle.dumps(Job(prompts=TEXTS[:1], model=model, settings={}, task=task)))
        with closing(await service.submit(job)) as run:
            return [pickle.loads(pickle.dumps(piece)).result async for piece in run]

    with closing(Follower(engine._core, ServerOptions())) as replica:
        classified = asyncio.run(results(replica, "classify", "mood"))
        embedded = asyncio.run(results(replica, "embed", "search"))
    assert classified[0].logits == pytest.approx(engine.classify(TEXTS[0], adapter="mood")[0].logits, abs=1e-5)
    assert np.array(embedded) == pytest.approx(engine.embed(TEXTS[0], adapter="search"), abs=1e-6)
