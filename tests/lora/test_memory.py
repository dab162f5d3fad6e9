"""More adapters than fit, and adapters that change on disk."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest
import tiny

from lorakit import LorakitError, Request
from lorakit.base.options import EngineOptions
from lorakit.lora import files, watcher

WEIGHTS = "adapter_model.safetensors"
NAMES = list("abcdef")
SHORT = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def originals(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    return {name: tiny.make_adapter(model, folder / name, seed=seed) for seed, name in enumerate(NAMES)}


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["a"].parent, tmp_path / "served")


@pytest.fixture
def expected(make_engine, originals):
    roomy = make_engine(adapters=originals)
    return {name: roomy.generate(tiny.TEXT, adapter=name, **SHORT).token_ids for name in NAMES}


@pytest.fixture
def room_for_two(make_engine, originals):
    size = make_engine(adapters={"a": originals["a"]}).stats()["adapter_bytes"]
    return lambda **options: make_engine(**{"adapters": None, "adapter_memory": 2 * size + 1} | options)


@pytest.mark.parametrize(("text", "size"), [("512MiB", 2**29), ("1.5 GB", 15 * 10**8), ("64k", 64000), ("100", 100)])
def test_sizes(text, size):
    assert EngineOptions.parse({"adapter_memory": text}).adapter_memory == size


def test_the_least_recently_used_goes_first(room_for_two, folder):
    engine, evicted = room_for_two(adapter_dir=folder), []
    engine.on("evict", evicted.append)
    ids = [engine.generate(tiny.TEXT, adapter=name, max_tokens=1).id for name in "abacb"]
    assert [(event.cache, event.adapter, event.request_id) for event in evicted] == [
        ("adapter", "b", ids[3]),
        ("adapter", "a", ids[4]),
    ]
    assert engine.generate(tiny.TEXT, adapter="a", max_tokens=1).cached_tokens > 0  # its cached prefix outlived it


@pytest.mark.parametrize("how", ["directory", "named"])
def test_a_batch_with_more_adapters_than_fit_takes_turns(
    room_for_two, folder, expected, before_forward, monkeypatch, how
):
    if how == "named":
        engine = room_for_two(adapters={name: folder / name for name in NAMES})
        shutil.rmtree(folder)
    else:
        engine = room_for_two(adapter_dir=folder)
    stream = engine.generate([Request(tiny.TEXT, adapter=name) for name in NAMES * 2], stream=True, **SHORT)
    resident, readers, stamp = [], set(), files.stamp
    before_forward(lambda batch: resident.append(engine.stats()["adapters_resident"]))
    monkeypatch.setattr(files, "stamp", lambda path: readers.add(threading.current_thread().name) or stamp(path))
    completions = [delta.completion for delta in stream if delta.completion]
    assert [done.token_ids for done in completions] == [expected[done.adapter] for done in completions]
    assert (len(completions), max(resident), readers) == (12, 2, {"lorakit-loader"})
    tiny.assert_nothing_held(engine)


def test_threads_share_the_room(room_for_two, folder, expected):
    engine, names = room_for_two(adapter_dir=folder), NAMES * 8
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda name: engine.generate(tiny.TEXT, adapter=name, **SHORT).token_ids, names))
    assert answers == [expected[name] for name in names]
    assert engine.stats()["adapter_bytes"] <= engine.stats()["adapter_memory"]


def test_a_waiting_request_never_runs_on_changed_files(room_for_two, folder, expected):
    engine = room_for_two(adapter_dir=folder)
    stream = engine.generate([Request(tiny.TEXT, adapter=name) for name in "abcd"], stream=True, **SHORT)
    shutil.copy(folder / "f" / WEIGHTS, folder / "c" / WEIGHTS)
    done = {delta.completion.adapter: delta.completion for delta in stream if delta.completion}
    assert "has changed since the request was made" in done["c"].error
    assert done["d"].token_ids == expected["d"]
    assert engine.generate(tiny.TEXT, adapter="c", **SHORT).token_ids == expected["f"]


def test_what_can_never_fit_is_refused(room_for_two, make_engine, folder):
    with pytest.raises(LorakitError, match="adapter_memory is"):
        room_for_two(adapter_dir=folder).generate("Hello", adapter=dict.fromkeys("abc", 1))
    with pytest.raises(LorakitError, match="adapter_memory is 1000"):
        make_engine(adapter_memory="1kB")


def test_a_thousand_replacements_leave_memory_flat(make_engine, originals):
    engine = make_engine(adapters=None, kv_cache_tokens=64)

    def replace(count):
        for index in range(count):
            engine.load_adapter("a", originals[NAMES[index % 6]])
            engine.generate([5], adapter="a", max_tokens=1)
        return psutil.Process().memory_info().rss

    before = replace(50)
    assert replace(1000) - before < 50 * engine.stats()["adapter_bytes"]


def test_watching_takes_each_whole_save_and_no_half_one(make_engine, folder, expected, caplog, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 3600)
    engine = make_engine(adapters=None, adapter_dir=folder, watch=True)

    def serves(polls):
        for _ in range(polls):
            engine._core.watcher.poll()
        return engine.generate(tiny.TEXT, adapter="a", **SHORT).token_ids

    assert serves(0) == expected["a"]
    new = (folder / "b" / WEIGHTS).read_bytes()
    (folder / "a" / WEIGHTS).write_bytes(new[: len(new) // 2])
    assert serves(4) == expected["a"]
    assert caplog.text.count("half-written") == 1
    (folder / "a" / WEIGHTS).write_bytes(new)
    assert [serves(1), serves(1)] == [expected["a"], expected["b"]]


def test_watching_a_relative_path_outlasts_the_folder_and_never_asks_the_hub(
    make_engine, folder, expected, monkeypatch
):
    monkeypatch.setattr("lorakit.base.hub.Repository._download", lambda *arguments: pytest.fail("the hub was asked"))
    monkeypatch.chdir(folder)
    engine = make_engine(adapters={"a": "a"})
    shutil.rmtree("a")
    engine._core.watcher.poll()
    monkeypatch.chdir(folder.parent)
    shutil.copytree(folder / "b", folder / "a")
    for _ in range(2):
        engine._core.watcher.poll()
    assert engine.generate(tiny.TEXT, adapter="a", **SHORT).token_ids == expected["b"]


def test_watching_outlasts_a_lack_of_memory(make_engine, folder, expected, monkeypatch, caplog):
    engine = make_engine(adapters={"a": folder / "a"})

    def save_and_serve(name):
        shutil.copy(folder / name / WEIGHTS, folder / "a")
        for _ in range(2):
            engine._core.watcher.poll()
        return engine.generate(tiny.TEXT, adapter="a", **SHORT).token_ids

    with monkeypatch.context() as patch:
        patch.setattr(files, "read_tensors", Mock(side_effect=MemoryError("no room")))
        assert save_and_serve("b") == expected["a"]
    assert "no room" in caplog.text
    assert save_and_serve("c") == expected["c"]


def test_an_adapter_read_for_no_request_names_none(make_engine, folder):
    engine = make_engine(adapters=None, adapter_dir=folder)
    with engine.trace() as trace:
        engine.render("Hi", adapter="a")
        engine.load_adapter("a", folder / "b")
    assert [(event.action, event.request_id) for event in trace.events] == [("load", None), ("replace", None)]


@pytest.mark.filterwarnings("ignore:.*is a training folder")
def test_watch_follows_a_training_run(make_engine, folder, expected, tmp_path, monkeypatch, eventually):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)
    shutil.copytree(folder / "a", tmp_path / "run" / "checkpoint-1")
    engine = make_engine(adapters={"run": tmp_path / "run"}, watch=True)
    shutil.copytree(folder / "b", tmp_path / "run" / "checkpoint-2")
    eventually(lambda: engine.generate(tiny.TEXT, adapter="run", **SHORT).token_ids == expected["b"])
    engine.close()
    assert "lorakit-watch" not in [thread.name for thread in threading.enumerate()]
