"""Random submissions, cancellations and swaps on a small pool, with the books checked after each."""

import random
from collections import Counter

import pytest
import tiny

from lorakit.base.batch import blocks_for

DOCUMENTS = [tiny.tokens(70, seed) for seed in range(3)]


def check_books(engine):
    stepper = engine._core.driver.stepper
    scheduler, pool = stepper.scheduler, stepper.scheduler.cache_manager._pool
    assert pool._ref_counts == Counter(block for sequence in scheduler.running for block in sequence.blocks)
    assert sorted([*pool._ref_counts, *pool._idle, *pool._free]) == list(range(pool._first_untouched))
    assert pool._first_untouched <= pool.capacity
    assert {block: key for key, block in pool._block_by_key.items()} == {
        block: label.key for block, label in pool._contents.items()
    }
    assert set(pool._idle) <= set(pool._contents)
    assert not set(pool._free) & set(pool._contents)
    assert all(not sequence.blocks for sequence in scheduler.waiting)
    assert all(len(sequence.blocks) <= blocks_for(len(sequence.tokens)) for sequence in scheduler.running)
    registry = engine._core.registry
    held = {weights for sequence in stepper.sequences() if sequence.lease for weights, _ in sequence.lease.terms}
    assert set(registry.resident()) == held | {registry.resolve(name).weights for name in engine.adapters}


def random_request(generator):
    prompt = generator.choice(DOCUMENTS)[: generator.randrange(70)] + tiny.tokens(3, generator.randrange(4))
    return prompt, {
        "max_tokens": generator.randrange(1, 50),
        "temperature": generator.choice([0, 1.0]),
        "top_p": generator.choice([1.0, 0.8]),
        "seed": generator.randrange(3),
        "presence_penalty": generator.choice([0, 0.5]),
        "repetition_penalty": generator.choice([1, 0.6]),  # which makes answers repeat, and so be guessed
        "stop": generator.choice([None, "e"]),
        "logprobs": True,
        "prompt_logprobs": generator.random() < 0.2,
        "cache_salt": generator.choice([None, None, None, "salt"]),
    }


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("drafter", ["off", "ngram", "model"])
def test_every_answer_is_cold_and_every_block_and_pin_is_accounted_for(
    make_engine, adapters, draft_model, seed, drafter
):
    generator = random.Random(seed)
    dtype = ["float32", "bfloat16"][seed % 2]
    cold = make_engine(dtype=dtype, prefix_caching=False, max_batch_tokens=1024)
    speculation = {"speculative": draft_model if drafter == "model" else drafter, "speculative_tokens": 1 + seed}
    engine = make_engine(
        dtype=dtype, adapters=None, **speculation, kv_cache_tokens=176, max_batch_tokens=[5, 24, 200][seed % 3]
    )
    meanings, streams, seen = {None: None}, {}, Counter()

    def advance(stream):
        if completion := next(stream).completion:
            prompt, settings = streams.pop(stream)
            assert tiny.essence(completion) == tiny.essence(cold.generate(prompt, **settings))
            seen["finished"] += 1

    for _ in range(1200):
        roll, name = generator.random(), generator.choice("ab")
        if roll < 0.12 and len(streams) < 8:
            (prompt, settings), name = random_request(generator), generator.choice(list(meanings))
            stream = engine.generate(prompt, adapter=name, stream=True, **settings)
            streams[stream] = prompt, settings | {"adapter": meanings[name]}
        elif 0.12 < roll < 0.14 and streams:
            stream = generator.choice(list(streams))
            stream.close()
            del streams[stream]
            seen["cancelled"] += 1
        elif 0.14 < roll < 0.17:
            meanings[name] = generator.choice(list(adapters))
            engine.load_adapter(name, adapters[meanings[name]])
        elif 0.17 < roll < 0.18 and meanings.pop(name, None):
            engine.unload_adapter(name)
        elif 0.18 < roll < 0.183:
            engine.clear_cache()
        elif streams:
            advance(generator.choice(list(streams)))
        check_books(engine)
    while streams:
        advance(next(iter(streams)))

    tiny.assert_nothing_held(engine)
    stats = engine.stats()
    assert min(seen["finished"], seen["cancelled"], stats["preemptions"], stats["cached_tokens"]) > 0
    assert stats["kv_blocks_evicted"] > 0
    if drafter != "off":
        proposed, accepted = (sum(each[name] for each in stats["drafts"].values()) for name in ("proposed", "accepted"))
        assert 0 < accepted < proposed
    if drafter == "model":
        assert engine._core.driver.stepper.speculator.drafter.cache_manager.usage().blocks.in_use == 0
