"""LoRAX's and TGI's routes, through `lorax-client` and huggingface-hub's `InferenceClient`."""

import json
import shutil
from statistics import fmean

import huggingface_hub
import jsonschema
import lorax
import pytest
import tiny
from scripting import script_answers

from lorakit import Engine

FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # in lorax-client


@pytest.fixture
def client(shared):
    return lorax.Client(shared.url)


@pytest.fixture
def hub_client(shared, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # which would call the hub
    return huggingface_hub.InferenceClient(shared.url, token="unused", provider="hf-inference")


def text_of(tokens):
    return "".join(token.text for token in tokens if not token.special)


def test_generation_with_details_is_pefts(client, shared, model, adapters):
    reply = client.generate(
        tiny.TEXT, "wide", "local", max_new_tokens=9, decoder_input_details=True, return_k_alternatives=2
    )
    details, alone = reply.details, shared.engine.generate(tiny.TEXT, adapter="wide", max_tokens=9)
    assert reply.generated_text == alone.text == text_of(details.tokens)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 9, None)
    assert (details.prompt_tokens, "".join(token.text for token in details.prefill)) == (alone.prompt_tokens, tiny.TEXT)
    tokens = details.prefill + details.tokens
    rows = tiny.oracle_logprobs(tiny.oracle(model, adapters["wide"]), [token.id for token in tokens])
    expected = [row[token.id].item() for row, token in zip(rows, tokens[1:], strict=False)]
    assert [token.logprob for token in tokens[1:]] == pytest.approx(expected, abs=1e-3)
    assert [each.id for each in details.tokens[-1].alternative_tokens] == rows[-2].topk(2).indices.tolist()


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_has_an_event_for_each_token_and_adds_up(client, shared, seed):
    """The random model writes broken characters, and under a low temperature repeats that drafts can guess."""
    settings = {"adapter_id": "plain", "seed": seed, "temperature": 0.05 + seed / 5, "max_new_tokens": 200}
    whole = client.generate("ha ha ha", **settings).generated_text
    for stops in ([], [whole[9:12]], [whole[3] + "never", whole[-1] + "never"]):
        plain = client.generate("ha ha ha", **settings, stop_sequences=stops)
        *events, last = client.generate_stream("ha ha ha", **settings, stop_sequences=stops)
        tokens = [event.token for event in (*events, last)]
        assert text_of(tokens) == last.generated_text == plain.generated_text == text_of(plain.details.tokens)
        assert [(token.id, token.logprob) for token in tokens] == [
            (each.id, each.logprob) for each in plain.details.tokens
        ]
        assert {(event.generated_text, event.details) for event in events} <= {(None, None)}
        assert (last.details.finish_reason == "stop_sequence") == (len(stops) == 1)


def test_the_end_token_is_special_and_can_be_ignored(client, shared):
    schema = {"type": "json_object", "schema": FLAG}
    reply = client.generate("Hello", response_format=schema, stop_sequences=["never"])
    jsonschema.validate(json.loads(reply.generated_text), FLAG)
    last = reply.details.tokens[-1]
    assert (reply.details.finish_reason, last.id, last.text, last.special) == ("eos_token", tiny.END, "</s>", True)
    ending = next(
        seed
        for seed in range(99)
        if shared.engine.generate("a", seed=seed, temperature=9, max_tokens=40).finish_reason == "stop"
    )
    settings = {"seed": ending, "temperature": 9, "max_new_tokens": 41}
    assert client.generate("a", **settings).details.finish_reason == "eos_token"
    assert client.generate("a", **settings, ignore_eos_token=True).details.generated_tokens == 41


@pytest.mark.parametrize(
    ("stops", "text", "reason"),
    [(["never"], "Hi", "eos_token"), (["i</s>"], "H", "stop_sequence"), (["</s>"], "Hi", "stop_sequence")],
)
def test_the_finish_reason_is_what_ended_the_answer(serve, model, tmp_path, monkeypatch, stops, text, reason):
    """Whether or not the last token is special: an end token need not be, and a stop string may end in one."""
    tokenizer = tiny.make_tokenizer()
    (ordinary_end,) = tokenizer.encode(".", add_special_tokens=False)
    shutil.copytree(model, tmp_path / "model")
    tiny.edit_json(tmp_path / "model" / "generation_config.json", eos_token_id=ordinary_end)
    said = tokenizer.encode("Hi", add_special_tokens=False)
    script_answers(monkeypatch, [*said, ordinary_end if reason == "eos_token" else tiny.END])
    with Engine(tmp_path / "model", device="cpu") as engine:
        reply = lorax.Client(serve(engine).url).generate("Hello", max_new_tokens=9, stop_sequences=stops)
    assert (reply.generated_text, reply.details.finish_reason) == (text, reason)


def test_a_linear_merge_is_a_blend(client, shared):
    merged = lorax.MergedAdapters(ids=["plain", "wide"], weights=[1.0, -0.5], merge_strategy="linear", density=0.2)
    blend, alone = (
        shared.engine.generate("Hello", adapter=adapter, max_tokens=8).text
        for adapter in ({"plain": 1, "wide": -0.5}, "plain")
    )
    assert client.generate("Hello", merged_adapters=merged, max_new_tokens=8).generated_text == blend != alone


def test_sampling_tells_its_seed_and_best_of_keeps_the_likeliest(client):
    reply = client.generate("Hello", do_sample=True, best_of=4, max_new_tokens=6)
    others = reply.details.best_of_sequences
    means = [fmean(token.logprob for token in each.tokens) for each in (reply.details, *others)]
    assert (len(set(means)), means) == (4, sorted(means, reverse=True))
    for text, seed in [(reply.generated_text, reply.details.seed), (others[0].generated_text, others[0].seed)]:
        assert client.generate("Hello", do_sample=True, seed=seed, max_new_tokens=6).generated_text == text


def test_truncate_full_text_and_a_path_for_a_name(client, shared, adapters):
    tail = shared.engine.tokenizer.encode(tiny.TEXT * 99)[-5:]
    reply = client.generate(
        tiny.TEXT * 99, str(adapters["wide"]), "local", truncate=5, return_full_text=True, max_new_tokens=4
    )
    assert reply.generated_text == tiny.TEXT * 99 + shared.engine.generate(tail, adapter="wide", max_tokens=4).text
    assert shared.engine.adapters == ["narrow", "plain", "wide"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adapter_id": "plian"}, "Did you mean 'plain'"),
        ({"adapter_id": "plain", "adapter_source": "s3"}, "adapter_source"),
        ({"typical_p": 0.5}, "'parameters.typical_p' is not supported"),
        ({"watermark": True}, "watermark"),
        ({"max_new_tokens": 5000}, "context holds 1024"),
        ({"merged_adapters": {"ids": ["plain"], "weights": [1], "merge_strategy": "ties", "density": 1}}, "'linear'"),
    ],
)
def test_refusals_arrive_as_the_clients_own_errors(client, settings, message):
    with pytest.raises(lorax.errors.ValidationError, match=message):
        client.generate("Hello", **settings)
    with pytest.raises(lorax.errors.ValidationError, match=message):
        list(client.generate_stream("Hello", **settings))


def test_the_hubs_client_generates_streams_and_chats(hub_client, shared):
    settings = {"adapter_id": "narrow", "max_new_tokens": 7}
    alone = shared.engine.generate("Hello", adapter="narrow", max_tokens=7)
    assert hub_client.text_generation("Hello", **settings) == alone.text
    assert "".join(hub_client.text_generation("Hello", **settings, stream=True)) == alone.text
    details = hub_client.text_generation("Hello", **settings, details=True, top_n_tokens=2).details
    assert [top[0]["id"] for top in details.top_tokens] == alone.token_ids
    *_, last = hub_client.text_generation("Hello", **settings, details=True, stream=True)
    assert (last.index, last.generated_text, last.details.input_length) == (7, alone.text, alone.prompt_tokens)
    for grammar in ({"type": "json", "value": FLAG}, {"type": "json", "value": json.dumps(FLAG)}):
        jsonschema.validate(json.loads(hub_client.text_generation("Hello", grammar=grammar)), FLAG)
    assert hub_client.text_generation("Hello", grammar={"type": "regex", "value": "a{3}"}) == "aaa"
    with pytest.raises(huggingface_hub.errors.ValidationError, match="regex"):
        hub_client.text_generation("Hello", grammar={"type": "regex", "value": "a("})
    for name in (None, "plain"):
        reply = hub_client.chat_completion(
            [{"role": "user", "content": "Hello"}], model=name, max_tokens=5, temperature=0
        )
        assert reply.choices[0].message.content == shared.engine.chat("Hello", adapter=name, max_tokens=5).text


def test_info_tokenize_and_the_routes_by_name(hub_client, shared):
    info = hub_client.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"], hub_client.health_check()) == (shared.engine.model, 1024, True)
    tokens = shared.post("/tokenize", {"inputs": tiny.TEXT}).json()
    assert [token["id"] for token in tokens] == shared.engine.tokenizer.encode(tiny.TEXT)
    assert "".join(token["text"] for token in tokens) == tiny.TEXT
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 3}}
    expected = {"generated_text": shared.engine.generate("Hello", max_tokens=3).text}
    assert (shared.post("/generate", body).json(), shared.post("/", body).json()) == (expected, [expected])
    *_, last, end = shared.post("/generate_stream", body).text.split("\n\n")
    assert (json.loads(last.removeprefix("data:"))["generated_text"], end) == (expected["generated_text"], "")
