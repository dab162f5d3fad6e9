"""When images are encoded, kept and freed, and that none of it changes an answer."""

import gc
import random
import weakref
from unittest.mock import Mock

import psutil
import pytest
import tiny
from tiny_vision import IMAGE, picture

from lorakit import Request
from lorakit.models.vision.vision import Vision

A, B = picture(1), picture(2)
QUICK = {"max_tokens": 6, "ignore_eos": True, "logprobs": True}
INTRO = f"<s>{tiny.TEXT} [<image>"


def sources(trace, completion):
    return [event.source for event in trace.events if event.kind == "image" and event.request_id == completion.id]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_use_gives_the_bits_of_a_cold_engine(seeing, open_seeing, compiled, dtype):
    chance, pictures = random.Random(5), [A, B, picture(3, (20, 44))]
    requests = []
    for seed in range(24):
        images = chance.choices(pictures, k=chance.choice([0, 1, 1, 2]))
        text = "<s>the lazy dog and the fox " + " and <image>" * len(images) + " the dog the dog" * chance.randint(1, 3)
        settings = {"adapter": chance.choice([None, "everywhere", "language"]), "temperature": seed % 2, "seed": seed}
        requests.append(Request(text, images=images, **settings, **QUICK | {"max_tokens": 30}))
    cold = open_seeing(seeing, dtype=dtype, prefix_caching=False, image_cache_memory=1)
    expected = [tiny.essence(cold.generate(request)) for request in requests]
    longest = max(
        cold.generate(each.prompt, images=each.settings["images"], max_tokens=1).prompt_tokens for each in requests
    )
    busy = {"max_batch_tokens": 13, "kv_cache_tokens": longest + 64, "speculative": "ngram", "speculative_tokens": 2}
    engine = open_seeing(
        seeing, dtype=dtype, image_cache_memory=300_000 if seeing.family == "mllama" else 30_000, **busy
    )
    assert [tiny.essence(completion) for completion in engine.generate(requests)] == expected
    stats = engine.stats()
    assert all(stats[name] for name in ("preemptions", "cached_tokens", "image_tiles_evicted", "drafts")), stats
    tiny.assert_nothing_held(engine)


def test_a_second_question_encodes_nothing(seeing, open_seeing):
    engine = open_seeing(seeing)
    with engine.trace() as trace:
        first = engine.generate(f"{INTRO} {tiny.TEXT} One?", images=A, **QUICK)
        second = engine.generate(f"{INTRO} {tiny.TEXT} Two?", images=A.copy(), **QUICK)
        moved = engine.generate("<s>Elsewhere <image>", images=A, **QUICK)
    assert set(sources(trace, first)) == {"encoded"}
    assert set(sources(trace, second)) == {"image_cache" if seeing.family == "mllama" else "prefix_cache"}
    assert set(sources(trace, moved)) == {"image_cache"}
    assert second.cached_tokens > second.prompt_tokens - 20
    assert "from the image cache" in trace.explain(moved)
    assert "  image  " in trace.explain(first)


def test_a_hit_may_end_inside_an_image(tiled, open_seeing):
    engine = open_seeing(tiled, max_batch_tokens=7, image_cache_memory=1)
    stream = engine.generate(INTRO, images=A, stream=True, **QUICK)
    engine.on("image", lambda event: event.tile == 2 and stream.close())
    list(stream)
    tiny.assert_nothing_held(engine)
    with engine.trace() as trace:
        again = engine.generate(INTRO, images=A, **QUICK)
    assert sources(trace, again)[0] == "prefix_cache"
    assert sources(trace, again)[-1] == "encoded"
    assert again.token_ids == open_seeing(tiled).generate(INTRO, images=A, **QUICK).token_ids


@pytest.mark.parametrize("text", [True, False])
def test_text_before_another_image_hits_unless_it_sees_that(seeing, open_seeing, text):
    engine = open_seeing(seeing)
    with engine.trace(text=text) as trace:
        first, second = (engine.generate(f"{INTRO} {tiny.TEXT}", images=image, **QUICK) for image in (A, B))
    position = 0 if seeing.family == "mllama" else first.prompt_token_ids.index(IMAGE)
    assert second.cached_tokens == position // 16 * 16
    assert f"from token {position} on depends on another image" in trace.explain(second)


def test_the_key_has_the_salt_and_an_adapter_only_if_that_touches_the_tower(tiled, open_seeing, tmp_path):
    engine = open_seeing(tiled)

    def encodes(**settings):
        before = engine.stats()["image_tiles_encoded"]
        engine.generate(INTRO, images=A, **QUICK, **settings)
        return engine.stats()["image_tiles_encoded"] > before

    assert [encodes(), encodes(adapter="language"), encodes(adapter="everywhere")] == [True, False, True]
    assert [encodes(adapter="everywhere"), encodes(cache_salt="x")] == [False, True]
    engine.load_adapter("everywhere", tiled.make_adapter(tmp_path, 7, target_modules="all-linear"))
    assert encodes(adapter="everywhere")
    engine.clear_cache()
    assert (engine.stats()["image_bytes"], encodes()) == (0, True)


def test_one_tile_a_step_while_a_neighbour_streams(tiled, open_seeing):
    engine = open_seeing(tiled)
    with engine.trace() as trace:
        talker, _, _ = engine.generate(
            ["Hi", Request(INTRO, images=A), Request(INTRO, images=B)], **QUICK | {"max_tokens": 20}
        )
    encoding = [event.step for event in trace.events if event.kind == "image"]
    talking = {event.step for event in trace.events if event.request_id == talker.id}
    assert len(encoding) == len(set(encoding)) == 10
    assert set(encoding) <= talking


def test_pixels_go_once_encoded_and_output_is_unpinned_after_its_last_row(tiled, open_seeing, monkeypatch):
    engine, encode, pixels, seen = open_seeing(tiled), Vision.encode, [], []

    def watched(self, tile, terms):
        pixels.append(weakref.ref(tile["pixel_values"]))
        return encode(self, tile, terms)

    monkeypatch.setattr(Vision, "encode", watched)
    engine.on(
        "prefill",
        lambda _: seen.append((sum(bool(each() is not None) for each in pixels), engine.stats()["image_tiles_pinned"])),
    )
    engine.generate(INTRO, images=A, **QUICK)
    assert (len(pixels), set(seen)) == (5, {(0, 0)})


def test_an_eviction_is_reported_and_explained(tiled, open_seeing):
    engine = open_seeing(tiled, image_cache_memory=5 * 9 * 72 * 4, prefix_caching=False)
    with engine.trace() as trace:
        first, second, third = (engine.generate(INTRO, images=image, **QUICK) for image in (A, B, A))
    eviction = next(event for event in trace.events if event.kind == "evict")
    assert (eviction.cache, eviction.reason, eviction.image_bytes) == ("image", "full", 9 * 72 * 4)
    assert (eviction.owner_request_id, eviction.request_id) == (first.id, second.id)
    assert "A larger image_cache_memory" in trace.explain(third)
    assert "<svg" in trace._repr_html_()


def test_mllama_requests_wait_for_room_for_their_images(vision_models, open_seeing):
    engine = open_seeing(vision_models("mllama"), image_cache_memory=1)
    with engine.trace() as trace:
        engine.generate([Request(INTRO, images=image) for image in (A, B)], **QUICK)
    assert {event.batch_requests for event in trace.events if event.kind == "decode"} == {1}


def test_a_tile_that_fails_fails_only_its_requests(seeing, open_seeing, monkeypatch):
    engine, encode, failures = open_seeing(seeing), Vision.encode, [MemoryError("no room")]

    def failing_once(self, tile, terms):
        if failures:
            raise failures.pop()
        return encode(self, tile, terms)

    monkeypatch.setattr(Vision, "encode", failing_once)
    batch = [Request("One <image>", images=A), Request("Two <image>", images=A), Request(INTRO, images=B), "Hi"]
    done = engine.generate(batch, **QUICK)
    assert [each.finish_reason for each in done] == ["error", "error", "length", "length"]
    assert "no room" in done[1].error
    tiny.assert_nothing_held(engine)
    assert engine.generate(batch[0], **QUICK).finish_reason == "length"


def test_drafts_stop_before_an_image_token(tiled, open_seeing, before_forward):
    engine, rows = open_seeing(tiled, speculative="ngram", speculative_tokens=4), []
    label = tiled.processor.tokenizer.convert_tokens_to_ids("<global-img>")
    before_forward(lambda batch: batch.logit_rows and rows.append(batch.token_ids))
    # In the prompt, image tokens follow that label.
    engine.generate(INTRO, images=A, logit_bias={label: 100}, **QUICK)
    assert all(set(ids) == {label} for ids in rows[1:])


def test_resident_memory_is_flat_over_500_images(vision_models, open_seeing):
    engine = open_seeing(vision_models("llava"), image_cache_memory="100KB", kv_cache_tokens=512)

    def resident_after(seeds):
        for seed in seeds:
            engine.generate("<image>", images=picture(seed, (160, 160)), max_tokens=1)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(range(50))
    # Their pixels come to 38 MB, and their rows to 5 MB.
    assert resident_after(range(50, 550)) - before < 2 * 2**20


def test_a_timeout_during_encoding_reaches_the_caller(seeing, open_seeing, monkeypatch):
    engine = open_seeing(seeing)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):  # noqa: PT012
        patch.setattr(Vision, "encode", Mock(side_effect=TimeoutError))
        engine.generate(INTRO, images=A, **QUICK)
    tiny.assert_nothing_held(engine)
    assert engine.generate(INTRO, images=A, **QUICK).finish_reason == "length"
