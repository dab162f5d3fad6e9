import pytest
import tiny

from lorakit import LorakitError, Request

SHORT = {"max_tokens": 8, "ignore_eos": True}


def test_it_is_one_chat_batch_in_the_order_asked(engine):
    names = ["wide", None, "plain"]
    with engine.trace() as trace:
        comparison = engine.compare("Hello", adapters=names, system="Be brief.", **SHORT)
    assert {event.batch_requests for event in trace.events if event.kind == "decode"} == {3}
    assert [(answer.adapter, answer.token_ids) for answer in comparison] == [
        (name, engine.chat("Hello", adapter=name, system="Be brief.", **SHORT).token_ids) for name in names
    ]


def test_departures_are_from_the_base_or_else_from_the_first(engine):
    comparison = engine.compare(Request("Hello", **SHORT), ["wide", None, None])
    position, base = comparison.departures[0], comparison[1].token_ids
    assert comparison.departures[1:] == [None, None]
    assert comparison[0].token_ids[:position] == base[:position]
    assert comparison[0].token_ids[position] != base[position]
    assert engine.compare("Hello", ["plain", "plain"], **SHORT).departures == [None, None]


def test_the_default_limit_is_said_and_gives_way_to_the_context(engine):
    comparison = engine.compare("Hello", [None], ignore_eos=True)
    assert len(comparison[0].token_ids) == 512
    assert "Stopped at 512 new tokens" in repr(comparison)
    assert "Stopped at 512 new tokens" in comparison._repr_html_()
    assert engine.compare("Hello", [None], **SHORT).notes == []
    crowded = engine.compare("Z" * 990, [None], ignore_eos=True)
    assert (crowded[0].prompt_tokens + len(crowded[0].token_ids), crowded.notes) == (1024, [])


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ("Hello", {"adapters": []}, "must be a list of adapters"),
        ("Hello", {"adapters": "plain"}, "must be a list of adapters"),
        ("Hello", {"adapters": [None, "plane"]}, "Did you mean 'plain'"),
        ("Hello", {"adapters": [None], "adapter": "plain"}, "no adapter="),
        ("Hello", {"adapters": [None], "stream": True}, "'stream' is not supported"),
        (["Hello", "There"], {"adapters": [None]}, "message"),
    ],
)
def test_bad_arguments_run_nothing(engine, prompt, arguments, message):
    with pytest.raises(LorakitError, match=message):
        engine.compare(prompt, **arguments)
    assert engine.stats()["steps"] == 0
    tiny.assert_nothing_held(engine)


def test_an_adapter_named_base_is_told_from_the_base(make_engine, adapters):
    engine = make_engine(adapters={"base": adapters["wide"]})
    page = engine.compare("Hello", adapters=[None, "base"], **SHORT)._repr_html_()
    assert page.count(">base<") == page.count(">base (adapter)<") == 1
