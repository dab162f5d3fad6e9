import dataclasses
import io
import math
import re
from xml.etree import ElementTree

import pytest
import tiny
from rich.console import Console

from lorakit import Request
from lorakit.display.curves import Curves, Point, curves_text

SHORT = {"max_tokens": 8, "ignore_eos": True}
HOSTILE = '"><script>x</script>[bold]&\x1b[2J'
STATIC_TAGS = {"div", "span", "b", "table", "tr", "th", "td", "svg", "g", "path", "rect", "text", "title"}


def parsed(drawable):
    return ElementTree.fromstring(drawable._repr_html_())


def words_of(drawable):
    return "".join(parsed(drawable).itertext())


def printed(drawable, width=120, **options):
    console = Console(file=io.StringIO(), width=width, **options)
    console.print(drawable)
    return console.file.getvalue()


def marks(trace, kind):
    return sum(path.get("d").count("M") for path in parsed(trace).find("svg").iter("path") if path.get("class") == kind)


@pytest.fixture
def eventful(make_engine):
    engine = make_engine(kv_cache_tokens=64)
    with engine.trace() as trace:
        requests = [Request(tiny.tokens(20), adapter="plain"), Request(tiny.tokens(20, seed=1))]
        engine.generate(requests, max_tokens=30, ignore_eos=True)
        engine.generate(tiny.tokens(20, seed=1), max_tokens=1)
    return trace


def test_tokens_are_shaded_by_probability(engine):
    scores = {"text": "abc", "token_texts": ["a", "b", "c"], "logprobs": [0.0, math.log(0.4), -math.inf]}
    completion = dataclasses.replace(engine.generate("Hello", **SHORT), **scores)
    spans = list(parsed(completion).iter("span"))
    assert [(span.text, span.get("title")) for span in spans] == [("a", "p = 1"), ("b", "p = 0.4"), ("c", "p = 0")]
    certain, unsure, impossible = (float(re.search(r"([\d.]+)\)", span.get("style"))[1]) for span in spans)
    assert 0 == certain < unsure < impossible
    colored = printed(completion, force_terminal=True, color_system="truecolor", no_color=False)
    assert re.match(r"a\x1b\[([\d;]+)mb\x1b\[0m\x1b\[(?!\1)[\d;]+mc", colored)


def test_tool_calls_are_shown(engine):
    call = {"id": "call_0", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    completion = dataclasses.replace(engine.generate("Hello", **SHORT), text="", token_texts=[""], tool_calls=[call])
    for shown in (words_of(completion), printed(completion)):
        assert shown.startswith('Calls weather({"city": "Oslo"})')


def test_an_answer_without_scores_is_plain_text(engine):
    completion = dataclasses.replace(
        engine.generate("Hello", adapter="plain", **SHORT), text="Hi", token_texts=["H", "i"]
    )
    assert parsed(completion).find(".//span") is None
    assert words_of(completion).startswith("Hiplain · 8 new tokens")
    assert printed(completion).startswith("Hi\nplain · 8 new tokens")


def test_a_blend_is_named_by_its_parts(engine):
    comparison = engine.compare("Hello", [None, "plain"], **SHORT)
    comparison[1] = dataclasses.replace(comparison[1], adapter={"plain": 1.0, "wide": 0.5})
    for drawable in (comparison, comparison[1]):
        assert "1*plain + 0.5*wide" in words_of(drawable)
        assert "1*plain + 0.5*wide" in printed(drawable)


def test_a_comparison_marks_where_each_answer_departs(engine):
    comparison = engine.compare("Hello", [None] * 5, **SHORT)
    for index, texts in enumerate(["abc", "abc", "abX", "a", "abcd"]):
        changes = {"text": texts, "token_texts": list(texts), "token_ids": list(map(ord, texts))}
        comparison[index] = dataclasses.replace(comparison[index], **changes)
    for shown in (words_of(comparison), printed(comparison, 200)):
        assert re.findall(r"[abc]*▶\w*?(?=departs|\s)", shown) == ["ab▶X", "a▶", "abc▶d"]
        assert re.findall(r"same as base|at token \d", shown) == ["same as base", *(f"at token {n}" for n in (2, 1, 3))]


def test_a_trace_has_a_lane_for_each_request_and_marks_what_happened(eventful):
    lanes = [group for group in parsed(eventful).iter("g") if group.find("title") is not None]
    admitted = [event for event in eventful.events if event.kind == "admit" and not event.resumed]
    assert [lane.find("text").text for lane in lanes] == [event.request_id[:8] for event in admitted]
    plain, base, base_again = (lane.find("path").get("stroke") for lane in lanes)
    assert plain != base == base_again
    assert (marks(eventful, "hit"), marks(eventful, "preempt")) == (1, 1)
    assert marks(eventful, "evict") > 0
    assert "4 of 4 blocks" in words_of(eventful)


@pytest.mark.parametrize("width", [60, 80, 200])
def test_the_terminal_twin_fits_and_has_the_same_marks(eventful, width):
    drawing = printed(eventful, width).partition("· queue")[0]
    assert (drawing.count("◆"), drawing.count("✕"), "▼" in drawing) == (1, 1, True)
    assert "16/20 cached" in drawing
    assert "peak 4 of 4 blocks" in drawing


def test_a_trace_of_100_000_events_stays_small_and_says_what_it_leaves_out(eventful):
    events = eventful.events.copy()
    for copy in range(1, 100_000 // len(events) + 1):
        eventful.events += [
            dataclasses.replace(
                event, request_id=f"{copy}{event.request_id}", step=event.step + 100 * copy, time=event.time + 60 * copy
            )
            for event in events
        ]
    html = eventful._repr_html_()
    assert len(eventful.events) > 100_000
    assert len(html) < 60_000
    assert "The lanes are the 40 slowest of" in html
    assert "in which no request ran" in html
    assert len(printed(eventful).splitlines()) < 55


def test_an_empty_trace_and_one_that_dropped_events(engine):
    with engine.trace(max_events=1) as trace:
        assert "0 requests, 0 events" in words_of(trace)
        assert "0 requests, 0 events" in printed(trace)
        engine.generate("Hello", **SHORT)
    assert "Dropped the oldest 9 events" in words_of(trace)
    assert "Dropped the oldest 9 events" in printed(trace)


def test_an_engine_draws_its_adapters_and_memory(make_engine, adapters):
    engine = make_engine(kv_cache_tokens=128)
    engine.generate(tiny.tokens(33), max_tokens=1)
    for index in range(30):
        engine.load_adapter(f"z{index}", adapters["narrow"])
    for shown in (words_of(engine), printed(engine, 300)):
        assert all(name in shown for name in adapters)
        assert "and 9 more" in shown
        assert f"{engine.stats()['weight_bytes'] / 1024:,.1f} KiB" in shown
        assert "0% in use and 25% cached, of 128 tokens" in shown
    engine.close()
    assert (engine._repr_html_(), printed(engine)) == (None, "Engine(closed)\n")


def test_no_text_becomes_markup_or_an_escape_code(engine, adapters, tmp_path):
    engine.load_adapter(HOSTILE, adapters["plain"])
    with engine.trace() as trace:
        comparison = engine.compare("Hello", [None, HOSTILE], logprobs=True, **SHORT)
    comparison[0] = dataclasses.replace(comparison[0], text=HOSTILE, token_texts=[HOSTILE], error=HOSTILE)
    for drawable in (comparison[0], comparison, trace, engine):
        elements = list(parsed(drawable).iter())
        assert {element.tag for element in elements} <= STATIC_TAGS
        assert not re.search(r"href|src=|url\(| on\w+=", drawable._repr_html_())
        assert HOSTILE.replace("\x1b", "␛") in words_of(drawable)
        assert '"><script>x' in printed(drawable, 300)
        assert "\x1b" not in printed(drawable)
    assert "[bold]" in printed(comparison[0])
    trace.save_html(tmp_path / "page.html")
    assert "<script" not in (tmp_path / "page.html").read_text()


def test_every_run_is_in_the_legend_of_its_curves():
    runs = {f"run{number}": [Point("a", 1, number), Point("b", 2, number)] for number in range(10)}
    legend = curves_text(Curves("loss", runs, None, "base")).plain.splitlines()[0]
    assert re.findall(r"run\d", legend) == list(runs)
