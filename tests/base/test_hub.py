import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
import tiny_tasks
from huggingface_hub import errors

from lorakit import LorakitError, LorakitWarning
from lorakit.base.hub import hub_id_of, is_path


@pytest.fixture
def hub(monkeypatch, adapters, tmp_path):
    """Stands in for the hub, with one adapter on it, and lists what was asked for."""
    snapshot = shutil.copytree(adapters["wide"], tmp_path / "models--team--wide" / "snapshots" / ("c" * 40))
    shutil.copytree(adapters["plain"], snapshot / "runs" / "one")
    asked = []

    def download(repository, name, revision=None, **options):
        asked.append((repository, name, revision))
        if repository != "team/wide":
            raise errors.LocalEntryNotFoundError("unreachable")
        if not (snapshot / name).exists():
            raise errors.RemoteEntryNotFoundError.__new__(errors.RemoteEntryNotFoundError)
        return str(snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_hub_adapter_is_read_from_one_commit(engine, model, adapters, hub):
    engine.load_adapter("a", "team/wide")
    assert [revision for _, _, revision in hub] == [None] + ["c" * 40] * (len(hub) - 1)
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, adapters["wide"])


@pytest.mark.parametrize(
    ("source", "options"), [("team/wide/runs/one@v2", {}), ("team/wide", {"revision": "v2", "subfolder": "runs/one"})]
)
def test_a_revision_and_a_subfolder(engine, model, adapters, hub, source, options):
    engine.load_adapter("a", source, **options)
    assert hub[0] == ("team/wide", "runs/one/adapter_config.json", "v2")
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, adapters["plain"])


def test_a_failure_names_both_readings(engine, hub):
    with pytest.raises(LorakitError, match="not a folder here, and as a hub id it failed"):
        engine.load_adapter("a", "team/missing")


@pytest.mark.parametrize("source", ["./typo", "/no/such", "~/no-such", "adapters/typo", "runs/typo", "C:\\runs\\a"])
def test_a_mistyped_path_never_goes_to_the_hub(engine, hub, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert is_path(source)
    with pytest.raises(LorakitError, match="does not exist"):
        engine.load_adapter("a", source)
    assert hub == []


def test_a_cached_snapshot_tells_its_id():
    assert hub_id_of("/cache/hub/models--team--some-model/snapshots/abc") == "team/some-model"
    assert hub_id_of("/models/some-model") is None


def failed_with(status):
    error = OSError(f"status {status}")
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("cause", "loads"), [(failed_with(404), True), (errors.OfflineModeIsEnabled(), True), (failed_with(503), False)]
)
def test_an_optional_file_is_absent_only_if_the_hub_or_the_user_says_so(engine, hub, monkeypatch, cause, loads):
    download = huggingface_hub.hf_hub_download

    def without_error_codes(*arguments, **options):
        try:
            return download(*arguments, **options)
        except errors.RemoteEntryNotFoundError:
            raise errors.LocalEntryNotFoundError("not cached") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", without_error_codes)
    with nullcontext() if loads else pytest.raises(LorakitError, match="status 503"):
        engine.load_adapter("a", "team/wide")
    assert ("a" in engine.adapters) == loads


def test_a_classifier_with_its_labels_is_not_taken_for_a_model(make_engine, task_adapters, hub, tmp_path):
    shutil.copytree(task_adapters["mood"], tmp_path / "models--team--wide" / "snapshots" / ("c" * 40) / "mood")
    with pytest.warns(LorakitWarning, match="That is an adapter"):
        engine = make_engine("team/wide/mood")
    assert engine.classify("x")[0].label in tiny_tasks.LABELS
