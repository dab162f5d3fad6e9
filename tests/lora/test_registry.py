import shutil

import pytest
import tiny

from lorakit import Engine, LorakitError
from lorakit.lora.wrong_base import is_another_model

LONG = {"max_tokens": 40, "ignore_eos": True, "logprobs": True}


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("change", ["replace", "unload"])
def test_running_and_queued_requests_finish_on_their_own_version(make_engine, adapters, change):
    expected = tiny.essence(make_engine().generate(tiny.TEXT, adapter="plain", **LONG))
    engine = make_engine(adapters={"a": adapters["plain"]})
    running = engine.generate(tiny.TEXT, adapter="a", stream=True, **LONG)
    next(running)
    queued = engine.generate(tiny.TEXT, adapter="a", stream=True, **LONG)
    engine.load_adapter("a", adapters["wide"]) if change == "replace" else engine.unload_adapter("a")
    remaining = len(engine.adapters)

    assert engine.stats()["adapters_resident"] == remaining + 1
    assert [tiny.essence(list(stream)[-1].completion) for stream in (running, queued)] == [expected, expected]
    assert engine.stats()["adapters_resident"] == remaining


def test_unloading_frees_the_memory(engine):
    engine.generate(tiny.TEXT, adapter="plain", max_tokens=2)
    assert engine.adapters == ["narrow", "plain", "wide"]
    assert engine.stats()["adapter_bytes"] > 0
    for name in engine.adapters:
        engine.unload_adapter(name)
    assert (engine.adapters, engine.stats()["adapter_bytes"]) == ([], 0)


def test_a_misspelt_name_gets_the_nearest(engine):
    for call in (lambda: engine.generate("Hello", adapter="plian"), lambda: engine.unload_adapter("plian")):
        with pytest.raises(LorakitError, match="Did you mean 'plain'"):
            call()


@pytest.mark.parametrize("name", ["", " ", None, 3])
def test_a_bad_name_is_refused(engine, adapters, name):
    with pytest.raises(LorakitError, match="name"):
        engine.load_adapter(name, adapters["plain"])


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters["plain"].parent, tmp_path / "served")


def test_a_directory_is_served_by_name_and_read_on_first_use(make_engine, model, adapters, folder):
    engine = make_engine(adapters=None, adapter_dir=folder)
    shutil.copytree(adapters["wide"], folder / "later")
    assert engine.adapters == ["later", "narrow", "plain", "wide"]
    assert engine.stats()["adapters_resident"] == 0
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="later", **tiny.SCORED), model, adapters["wide"])
    assert engine.stats()["adapters_resident"] == 1

    shutil.copytree(adapters["plain"], folder / "later", dirs_exist_ok=True)
    engine.unload_adapter("later")
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="later", **tiny.SCORED), model, adapters["plain"])


def test_an_adapter_for_another_base_is_not_offered(make_engine, folder, tmp_path):
    tiny.make_adapter(tiny.make_model(tmp_path / "other", hidden_size=48), folder / "foreign")
    engine = make_engine(adapters=None, adapter_dir=folder)
    assert engine.adapters == ["narrow", "plain", "wide"]
    with pytest.raises(LorakitError, match="another base model"):
        engine.generate("Hello", adapter="foreign")


def test_a_base_from_a_relative_path_keeps_its_adapters_in_another_working_folder(
    make_engine, model, folder, monkeypatch
):
    tiny.edit_json(folder / "plain" / "adapter_config.json", base_model_name_or_path="owner/original")
    monkeypatch.chdir(model.parent)
    engine = make_engine(model.name, adapter_dir=folder)
    monkeypatch.chdir(folder)
    assert engine.adapters == ["narrow", "plain", "wide"]


def test_a_name_cannot_lead_out_of_the_directory(make_engine, folder, scratch_adapter):
    engine = make_engine(adapters=None, adapter_dir=folder)
    for name in ("../scratch", str(scratch_adapter), "plain/", "..", "", "a\0b", "x" * 5000):
        with pytest.raises(LorakitError, match="no adapter named"):
            engine.generate("Hello", adapter=name)


@pytest.mark.parametrize(
    ("claimed", "other"),
    [
        ("meta-llama/Meta-Llama-3-8B-Instruct", False),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", False),
        ("/content/drive/model", False),
        (None, False),
        ("meta-llama/Meta-Llama-3-8B", True),
        ("mistralai/Mistral-7B-v0.1", True),
    ],
)
def test_only_a_plainly_different_name_counts_as_another_base(claimed, other):
    assert is_another_model("meta-llama/Meta-Llama-3-8B-Instruct", claimed) is other


def test_the_model_is_the_one_that_the_adapters_name(model, adapters, scratch_adapter):
    with Engine(adapters=adapters, device="cpu") as engine:
        assert engine.model == str(model)
    tiny.edit_json(scratch_adapter / "adapter_config.json", base_model_name_or_path="some/other")
    with pytest.raises(LorakitError, match="several"):
        Engine(adapters=adapters | {"odd": scratch_adapter})
    tiny.edit_json(scratch_adapter / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(LorakitError, match="name none"):
        Engine(adapters={"odd": scratch_adapter})
