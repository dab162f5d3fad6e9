from collections import Counter

import pytest

from lorakit.replicas import affinity
from lorakit.replicas.affinity import Placement, routing_key_of
from lorakit.server.service.protocol import Job

REPLICAS = ["a", "b", "c", "d"]
DOCUMENT = "All work and no play makes a dull day. " * 20


def route(model=None, prompt="Hello", copies=1, **settings):
    return routing_key_of(Job(prompts=[prompt], model=model, settings=settings, copies=copies), "base")


def send(placement, request, route, replicas=REPLICAS):
    placement.start(request, route, chosen := placement.choose(route, replicas), replicas)
    return chosen


def shared(one, other):
    return len(set(one.prefixes) & set(other.prefixes))


@pytest.mark.parametrize(
    "prompts",
    [
        (DOCUMENT + "Why?", DOCUMENT + "How?" * 99),
        (list(range(300)), [*range(300), 7, 8]),
        ([{"role": "user", "content": DOCUMENT}], [{"role": "user", "content": DOCUMENT}, {"role": "assistant"}]),
    ],
)
def test_prompts_that_start_alike_share_keys(prompts):
    short, long = (route("sql", each) for each in prompts)
    assert shared(short, long) >= len(short.prefixes) - 1 > 8


def test_keys_are_apart_wherever_the_cache_is():
    first = route("sql", DOCUMENT)
    others = [route("terse", DOCUMENT), route("sql", DOCUMENT, cache_salt="x"), route("sql", "?" + DOCUMENT)]
    assert [shared(first, other) for other in others] == [0, 0, 0]
    assert route({"x": 1.0, "y": 2.0}).adapter == route({"y": 1.0, "x": 0.5}).adapter != route("x").adapter
    assert route("base", DOCUMENT) == route("", DOCUMENT) == route(None, DOCUMENT)
    assert route("\ud800", "\ud800" * 99).prefixes


def test_an_adapter_stays_where_it_is_and_new_ones_go_to_the_idlest():
    placement = Placement()
    homes = {name: send(placement, name, route(name)) for name in "wxyz"}
    assert sorted(homes.values()) == REPLICAS
    assert {name: send(placement, f"{name} again", route(name, DOCUMENT)) for name in "zyxw"} == homes


def test_the_adapter_comes_first_and_then_the_longest_prefix():
    placement = Placement()
    for replica, prompt in (("a", "Hello"), ("b", DOCUMENT[:200]), ("c", DOCUMENT)):
        placement.start("earlier", route("sql", prompt), replica, REPLICAS)
    placement.start("earlier", route(None, DOCUMENT), "d", REPLICAS)
    asked = [route("sql", "Other"), route("sql", DOCUMENT[:200] + "?" * 99), route("sql", DOCUMENT + "?")]
    assert [placement.choose(each, REPLICAS) for each in asked] == ["a", "b", "c"]
    assert placement.choose(route(None, DOCUMENT + "?"), REPLICAS) == "d"


def test_a_busy_adapter_spills_evenly_and_comes_home():
    placement = Placement()
    chosen = [send(placement, str(number), route("sql")) for number in range(200)]
    assert len(set(chosen[:4])) == 1
    assert chosen[4] != chosen[0]
    loads = Counter(chosen)
    assert max(loads.values()) <= 1.25 * min(loads[each] for each in REPLICAS) + 5
    for number in range(200):
        placement.finish(str(number))
    assert placement.choose(route("sql"), REPLICAS) == chosen[0]


def test_load_counts_answers():
    placement = Placement()
    assert send(placement, "many", route("sql", copies=8)) != send(placement, "one", route("sql"))


def test_an_adapter_whose_replica_has_gone_finds_another():
    placement = Placement()
    home = send(placement, "first", route("sql"))
    others = [each for each in REPLICAS if each != home]
    assert send(placement, "second", route("sql"), others) == send(placement, "third", route("sql"), others) != home


def test_the_least_recently_used_keys_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "_MOST_ADAPTERS", 2)
    placement = Placement()
    for name in "xyxz":
        placement.start("same", route(name), "a", REPLICAS)
    assert [placement.choose(route(name), REPLICAS) == "a" for name in "xyz"] == [True, False, True]
