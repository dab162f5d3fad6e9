"""Adapters whose folders are being saved, deleted or linked while they are served."""

import shutil
import time

import pytest
import tiny

from lorakit import LorakitError, LorakitWarning
from lorakit.lora import files, folder_state, watcher

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
TEMPLATE = "Q: {{ messages[0].content }} A:"


def scores(engine, name):
    return engine.generate(tiny.tokens(6), adapter=name, max_tokens=1, prompt_logprobs=True).prompt_logprobs


@pytest.fixture
def served(adapters, tmp_path):
    """A folder that holds "plain" under the name "a"."""
    return shutil.copytree(adapters["plain"], tmp_path / "served" / "a").parent


@pytest.fixture
def manual_polls(monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 3600)


def settle(engine):
    for _ in range(2):
        engine._core.watcher.poll()


@pytest.fixture(params=[False, True], ids=["unwatched", "watched"])
def serving(request, make_engine, served, manual_polls):
    """An engine on that folder, and a call that lets its watcher look if it has one."""
    engine = make_engine(adapter_dir=served, watch=request.param)
    return engine, lambda: settle(engine) if request.param else None


def test_a_template_and_end_tokens_that_come_after_the_first_request_are_used(serving, served):
    engine, wait = serving
    assert engine.render("Hi", adapter="a") == engine.render("Hi")
    (served / "a" / "chat_template.jinja").write_text(TEMPLATE)
    wait()
    assert engine.render("Hi", adapter="a") == "Q: Hi A:"
    (served / "a" / "generation_config.json").write_text('{"eos_token_id": 77}')
    wait()
    assert engine.generate("Hi", adapter="a", logit_bias={77: 100}, max_tokens=3).finish_reason == "stop"


@pytest.mark.parametrize("order", [(WEIGHTS, CONFIG), (CONFIG, WEIGHTS)], ids=["trainer", "copy"])
def test_a_request_between_weights_and_config_does_not_keep_the_mix(serving, served, adapters, tmp_path, order):
    engine, wait = serving
    new = shutil.copytree(adapters["plain"], tmp_path / "new")
    tiny.edit_tensors(new / WEIGHTS, lambda tensors: {key: -2 * tensor for key, tensor in tensors.items()})
    tiny.edit_json(new / CONFIG, lora_alpha=3)
    engine.load_adapter("new", new)
    time.sleep(2 * folder_state.QUIET_SECONDS)

    shutil.copy2(new / order[0], served / "a")
    assert scores(engine, "a") not in (scores(engine, "new"), scores(engine, "plain"))
    shutil.copy2(new / order[1], served / "a")
    wait()
    assert scores(engine, "a") == scores(engine, "new")


def test_a_copy_that_begins_with_the_template_does_not_keep_the_old_weights(serving, served, adapters):
    engine, wait = serving
    time.sleep(2 * folder_state.QUIET_SECONDS)
    (served / "a" / "chat_template.jinja").write_text(TEMPLATE)
    assert scores(engine, "a") == scores(engine, "plain")
    shutil.copytree(adapters["wide"], served / "a", dirs_exist_ok=True)
    wait()
    assert scores(engine, "a") == scores(engine, "wide")


def test_a_mix_is_dropped_even_if_the_next_request_comes_a_whole_save_later(make_engine, served, adapters):
    engine = make_engine(adapter_dir=served)
    tiny.edit_json(served / "a" / CONFIG, lora_alpha=3)
    time.sleep(2 * folder_state.QUIET_SECONDS)
    shutil.copy(adapters["plain"] / WEIGHTS, served / "a")
    assert scores(engine, "a") != scores(engine, "plain")
    shutil.copytree(adapters["wide"], served / "a", dirs_exist_ok=True)
    assert scores(engine, "a") == scores(engine, "wide")


def test_without_watching_a_later_save_changes_nothing(make_engine, served, adapters, monkeypatch):
    monkeypatch.setattr(folder_state, "QUIET_SECONDS", 1.0)  # so that a busy machine's copy still counts as one save
    engine = make_engine(adapter_dir=served)
    engine.load_adapter("named", served / "a")
    before = scores(engine, "a")
    for name in (WEIGHTS, CONFIG):
        shutil.copy(adapters["wide"] / name, served / "a")
        assert scores(engine, "a") == scores(engine, "named") == before


def test_a_half_written_file_keeps_the_loaded_version_until_it_is_whole(make_engine, served, caplog):
    engine = make_engine(adapter_dir=served)
    before = scores(engine, "a")
    (served / "a" / "generation_config.json").write_text('{"eos_tok')
    assert scores(engine, "a") == scores(engine, "a") == before
    assert caplog.text.count("keeps its loaded version") == 1
    (served / "a" / "generation_config.json").write_text('{"eos_token_id": 77}')
    assert 77 in engine._core.registry.resolve("a").chat_tokenizer.end_tokens


@pytest.mark.parametrize("how", ["named", "directory"])
def test_a_folder_that_changes_during_the_read_is_read_again(make_engine, served, adapters, monkeypatch, how):
    engine = make_engine(adapter_dir=served)
    read_tensors = files.read_tensors

    def save_meanwhile(path):
        monkeypatch.setattr(files, "read_tensors", read_tensors)
        shutil.copytree(adapters["wide"], served / "a", dirs_exist_ok=True)
        return read_tensors(path)

    monkeypatch.setattr(files, "read_tensors", save_meanwhile)
    if how == "named":
        engine.load_adapter("a", served / "a")
    assert scores(engine, "a") == scores(engine, "wide")


def test_a_versions_digest_covers_its_text_files_and_not_its_place(engine, scratch_adapter):
    def digest():
        engine.load_adapter("a", scratch_adapter)
        return engine._core.registry.resolve("a").digest

    digests = [digest()]
    assert digests == [engine._core.registry.resolve("plain").digest]
    (scratch_adapter / "additional_chat_templates").mkdir()
    for name, text in [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.jinja", TEMPLATE + " "),
        ("additional_chat_templates/tool_use.jinja", TEMPLATE),
        ("generation_config.json", '{"eos_token_id": 77}'),
    ]:
        (scratch_adapter / name).write_text(text)
        digests.append(digest())
    assert len(set(digests)) == 5


@pytest.mark.usefixtures("manual_polls")
def test_watching_may_begin_before_the_first_checkpoint(make_engine, engine, adapters, tmp_path):
    runs = {name: tmp_path / name for name in ("polled", "asked")}
    for run in runs.values():
        run.mkdir()
    with pytest.warns(LorakitWarning, match="no checkpoint yet"):
        watching = make_engine(adapters=runs, watch=True)
    settle(watching)
    assert watching.adapters == []
    with pytest.raises(LorakitError, match="'asked' has no checkpoint yet"):
        scores(watching, "asked")

    for run in runs.values():
        shutil.copytree(adapters["wide"], run / "checkpoint-1")
    assert scores(watching, "asked") == scores(engine, "wide")
    settle(watching)
    assert watching.adapters == ["asked", "polled"]


def test_an_empty_run_needs_watching_and_a_model_and_a_typo_is_still_refused(make_engine, tmp_path):
    with pytest.raises(LorakitError, match=f"no {CONFIG}"):
        make_engine(adapters={"run": tmp_path})
    with pytest.raises(LorakitError, match="Say which model"):
        make_engine(None, adapters={"run": tmp_path}, watch=True)
    with pytest.raises(LorakitError, match="no checkpoint yet"):
        make_engine(tmp_path, watch=True)
    with pytest.raises(LorakitError, match="does not exist"):
        make_engine(adapters={"run": tmp_path / "typo"}, watch=True)


def test_a_deleted_folder_is_neither_listed_nor_served(make_engine, served):
    engine = make_engine(adapters=None, adapter_dir=served)
    engine.load_adapter("named", served / "a")
    before = scores(engine, "a")
    shutil.rmtree(served / "a")
    assert engine.adapters == ["named"]
    with pytest.raises(LorakitError, match="no adapter named 'a'"):
        scores(engine, "a")
    assert scores(engine, "named") == before


def test_links_are_followed_only_inside_the_directory(make_engine, served, adapters, tmp_path):
    outside = shutil.copytree(adapters["plain"], tmp_path / "outside")
    (served / "inside").symlink_to("a")
    (served / "folder").symlink_to(outside)
    (served / "run").mkdir()
    (served / "run" / "checkpoint-1").symlink_to(outside)
    for name in (WEIGHTS, CONFIG):
        shutil.copytree(outside, served / name, ignore=shutil.ignore_patterns(name))
        (served / name / name).symlink_to(outside / name)
    (tmp_path / "link").symlink_to(served)

    engine = make_engine(adapters=None, adapter_dir=tmp_path / "link")
    assert engine.adapters == ["a", "inside"]
    assert scores(engine, "inside") == scores(engine, "a")
    for name in ("folder", "run", WEIGHTS, CONFIG):
        with pytest.raises(LorakitError, match="link that leads out"):
            scores(engine, name)


def test_the_start_up_list_says_why_an_adapter_is_left_out(make_engine, served):
    from lorakit.cli.serve import _describe

    shutil.copytree(served / "a", served / "b")
    tiny.edit_json(served / "b" / CONFIG, r=5)
    *_, listed, left_out = _describe(make_engine(adapters=None, adapter_dir=served)._core).splitlines()
    assert listed == "Adapters: a"
    assert left_out.startswith("Left out b: ")
    assert "config from another run" in left_out
