import re
import time

import pytest
import tiny

from lorakit import LorakitError, Request, Trace
from lorakit.base.events import EvictEvent

ONE = {"max_tokens": 1}
PROMPT = tiny.tokens(70)


@pytest.fixture(params=[True, False], ids=["text", "no text"])
def text(request):
    return request.param


@pytest.fixture
def explain_last(tmp_path, text):
    """Runs some calls in a trace, and explains the last request. The file must give the same words."""

    def explain(engine, calls):
        with engine.trace(tmp_path / "trace.jsonl", text=text) as trace:
            calls()
        assert Trace.open(tmp_path / "trace.jsonl").explain() == trace.explain()
        return trace.explain()

    return explain


def milliseconds(explanation):
    rows = re.findall(r"(?m)^  ([a-z ]+?) +([\d.]+) (m?s) +\d+%", explanation)
    return {phase: float(number) * (1 if unit == "ms" else 1000) for phase, number, unit in rows}


def test_first_seen(engine, explain_last):
    words = explain_last(engine, lambda: [engine.generate(tiny.tokens(70, seed), **ONE) for seed in (1, 2)])
    assert "0 of 70 prompt tokens reused.\nThe prompt is first seen" in words
    assert "cannot tell" not in words


def test_a_full_hit(engine, explain_last):
    words = explain_last(engine, lambda: [engine.generate(PROMPT, **ONE) for _ in range(2)])
    assert "64 of 70 prompt tokens reused.\nThat is a full hit" in words


def test_a_difference_is_shown_from_both_sides(engine, explain_last, text):
    ran = []
    prompts = [f"{tiny.TEXT} Zoë 日{ending}" for ending in ("本 0123456789" * 3, "曜 ABCDEFGHIJ" * 3)]
    words = explain_last(engine, lambda: ran.extend(engine.generate(prompt, **ONE) for prompt in prompts))
    pairs = zip(ran[0].prompt_token_ids, ran[1].prompt_token_ids, strict=False)
    position = next(index for index, (first, second) in enumerate(pairs) if first != second)
    assert f"differs from an earlier prompt (request {ran[0].id[:8]})" in words
    if text:
        assert f"at token {position}:" in words
        assert re.search(r"earlier: .* 日' then '本 0.*\n  this one: .* 日' then '曜 A", words)
    else:
        start = position // 16 * 16
        assert f"between tokens {start} and {start + 15}" in words
    assert "Put what changes last" not in words


def test_a_change_at_the_very_start_is_told_from_a_new_prompt(engine, explain_last, text):
    prompts = [[5, *PROMPT], tiny.tokens(70, seed=1), [6, *PROMPT]]
    words = explain_last(engine, lambda: [engine.generate(prompt, **ONE) for prompt in prompts])
    assert ("at token 0:" if text else "between tokens 0 and 15") in words
    assert "Put what changes last" in words


def test_a_conversation_continues_its_last_answer(engine, explain_last, text):
    def talk():
        first = engine.generate(PROMPT, max_tokens=30, ignore_eos=True)
        engine.generate(PROMPT + first.token_ids + tiny.tokens(40, seed=1), **ONE)

    words = explain_last(engine, talk)
    assert f"96 of 140 prompt tokens reused.\nIt starts with the {99 if text else 96} tokens that request" in words


def test_the_same_text_in_other_tokens(engine):
    whole = engine.tokenizer.encode(" the dog")
    split = [token for character in " the dog" for token in engine.tokenizer.encode(character)]
    with engine.trace() as trace:
        engine.generate(PROMPT + whole, **ONE)
        engine.generate(PROMPT + split + PROMPT, **ONE)
    assert "The text there is the same, but it is split into other tokens." in trace.explain()


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"adapter": "plain"}, {"adapter": "wide"}, "on another adapter (adapter 'plain', not adapter 'wide')."),
        ({}, {"adapter": "wide"}, "on another adapter (the base model, not adapter 'wide')."),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, "with another salt (cache_salt)."),
        ({"adapter": "wide"}, {"cache_salt": "b"}, "on another adapter (adapter 'wide', not the base model) and with"),
    ],
)
def test_another_adapter_or_salt(engine, explain_last, first, second, cause):
    words = explain_last(engine, lambda: [engine.generate(PROMPT, **ONE, **each) for each in (first, second)])
    assert f"tokens, but ran {cause}" in words


def test_another_version(engine, adapters, explain_last):
    def swap():
        engine.generate(PROMPT, adapter="plain", **ONE)
        engine.generate(PROMPT, adapter="narrow", **ONE)
        engine.load_adapter("plain", adapters["wide"])
        engine.generate(PROMPT, adapter="plain", **ONE)

    assert "but ran on another version of adapter 'plain'" in explain_last(engine, swap)


def test_evicted_for_another_request(make_engine, explain_last):
    engine, ran = make_engine(kv_cache_tokens=128), []
    prompts = [tiny.tokens(100), tiny.tokens(60, seed=1), tiny.tokens(100)]
    words = explain_last(engine, lambda: ran.extend(engine.generate(prompt, **ONE) for prompt in prompts))
    owner, needy = ran[0].id[:8], ran[1].id[:8]
    assert f"{owner} had cached the block at token 64, but it was evicted at step 1 for request {needy}." in words


def test_cleared_even_if_it_was_cached_before_the_trace(engine, explain_last):
    engine.generate(PROMPT, **ONE)
    words = explain_last(engine, lambda: (engine.clear_cache(), engine.generate(PROMPT, **ONE)))
    assert words.endswith("but the cache was cleared at step 1.")


def test_the_earlier_request_was_cancelled_first(make_engine, explain_last):
    engine = make_engine(max_batch_tokens=20)

    def interrupt(event):
        raise KeyboardInterrupt

    def calls():
        with engine.on("prefill", interrupt), pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPT, **ONE)
        engine.generate(PROMPT, **ONE)

    assert "stopped or preempted before it had computed the block at token 16" in explain_last(engine, calls)


@pytest.mark.parametrize(
    ("options", "prompt", "settings", "cause"),
    [
        ({"prefix_caching": False}, PROMPT, {}, "Prefix caching is off."),
        ({}, PROMPT, {"prompt_logprobs": True}, "It asked for prompt_logprobs"),
        ({}, PROMPT[:16], {}, "The prompt is too short"),
    ],
)
def test_requests_that_could_not_have_hit(make_engine, explain_last, options, prompt, settings, cause):
    engine = make_engine(**options)
    assert cause in explain_last(engine, lambda: [engine.generate(prompt, **ONE, **settings) for _ in range(2)])


def test_a_trace_that_began_late_says_what_it_cannot_know(engine, explain_last):
    engine.generate(PROMPT, **ONE)
    engine.clear_cache()
    words = explain_last(engine, lambda: engine.generate(PROMPT, **ONE))
    assert "began at step 1, after other requests had run, so it cannot tell" in words
    words = explain_last(engine, lambda: engine.generate(PROMPT + PROMPT, **ONE))
    assert "The hit came from a request outside this trace. From token 64 on" in words
    stream = engine.generate(PROMPT, max_tokens=5, ignore_eos=True, stream=True)
    next(stream)
    assert "began too late and lacks this request's admission" in explain_last(engine, lambda: list(stream))


def test_a_trace_that_dropped_events_says_what_it_cannot_know(engine):
    with engine.trace(max_events=4) as trace:
        first, second = (engine.generate(PROMPT, adapter=name, **ONE) for name in ("plain", "wide"))
    assert "dropped its oldest 2 events, so it cannot tell" in trace.explain(second)
    assert "dropped its oldest events and lacks this request's admission" in trace.explain(first)


def test_unfinished_cancelled_and_failed_requests(engine, before_forward):
    with engine.trace() as trace:
        with engine.generate(PROMPT, max_tokens=5, ignore_eos=True, stream=True) as stream:
            next(stream)
            assert "had not finished" in trace.explain()
        assert "It ended with 'cancelled'" in trace.explain()
        engine.generate(PROMPT, stream=True).close()
        assert "it ended in the queue" in trace.explain()
        before_forward(lambda batch: bytes(2**60))  # out of memory
        (failed,) = engine.generate([PROMPT], **ONE)
        assert f"It ended with 'error'.\n{failed.error}" in trace.explain(failed)


def test_time_goes_to_the_phase_that_took_it(make_engine, adapters, before_forward):
    engine = make_engine(adapters=None, adapter_dir=adapters["plain"].parent, max_batch_tokens=40)
    before_forward(lambda batch: time.sleep(0.02))
    with engine.trace() as trace, engine.on("finish", lambda event: time.sleep(0.05)):
        requests = [Request(tiny.tokens(80, seed=1), **ONE), Request(PROMPT, adapter="plain", max_tokens=4)]
        _, completion = engine.generate(requests, ignore_eos=True)
    words = trace.explain(completion)
    spent = milliseconds(words)
    (load,) = (event for event in trace.events if event.kind == "adapter")
    assert spent["queue"] >= 90  # two steps of the first request, and the hook
    assert spent["prefill"] >= 39
    assert spent["decode"] >= 60
    assert spent["adapter load"] >= int(load.seconds * 1000)
    assert spent["preemption"] == 0
    assert sum(map(int, re.findall(r"(\d+)%", words))) in range(97, 104)  # six shares, each rounded
    assert "70 tokens in 2 steps" in words
    assert "3 tokens in 3 steps" in words


def test_waiting_and_computing_again_count_as_preemption(make_engine, before_forward):
    engine = make_engine(kv_cache_tokens=64)
    before_forward(lambda batch: time.sleep(0.003))
    with engine.trace() as trace:
        older, newer = engine.generate([tiny.tokens(20), tiny.tokens(20, seed=1)], max_tokens=30, ignore_eos=True)
    words = trace.explain(newer)
    assert f"preempted at step 13 for request {older.id[:8]}; it waited, then computed 33 tokens to resume" in words
    assert "20 tokens in 1 step, shared with up to 1 other request" in words
    assert milliseconds(words)["preemption"] >= 17 * 3
    assert milliseconds(trace.explain(older))["preemption"] == 0


def test_an_evicted_adapter_is_named_for_the_request_that_read_it_again(engine):
    with engine.trace() as trace:
        eviction = EvictEvent(
            step=7, time=time.time(), request_id="ab", adapter="plain", cache="adapter", reason="full"
        )
        trace.events.append(eviction)
        first, second = (engine.generate(PROMPT, adapter="plain", **ONE) for _ in range(2))
    assert "the adapter was evicted at step 7 for request ab" in trace.explain(first)
    assert "evicted" not in trace.explain(second)


def test_naming_a_request(engine):
    with engine.trace() as trace:
        with pytest.raises(LorakitError, match="has no requests"):
            trace.explain()
        completions = engine.generate([[5]] * 17, **ONE)
    first = completions[0]
    assert {trace.explain(name) for name in (first.id, first.id[:8], f"chatcmpl-{first.id}")} == {trace.explain(first)}
    initials = [completion.id[0] for completion in completions]
    for name, message in [
        (max(initials, key=initials.count), "Give more of it"),
        (engine.generate([5], **ONE), "only what ran while it was recording"),
        ("", "has no request ''"),
        (completions, "must be one Completion or its id"),
    ]:
        with pytest.raises(LorakitError, match=message):
            trace.explain(name)
