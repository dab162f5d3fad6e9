"""The real hub client, on a mock hub that can go down."""

import hashlib
import shutil
from http import HTTPStatus

import httpx2
import huggingface_hub
import pytest
import tiny
from huggingface_hub.utils import _http
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lorakit import LorakitError, LorakitWarning

CONFIG = "adapter_config.json"


class MockHub:
    def __init__(self):
        self.branches = {}  # a folder for each id and revision
        self.outage = None
        self.is_mirror = False  # which answers with a bare 404

    def answer(self, request):
        if self.outage == "unreachable":
            raise httpx2.ConnectError("Connection refused")
        if self.outage:
            return httpx2.Response(self.outage)
        if request.url.path.startswith("/api/models/"):
            return self.describe(*request.url.path.split("/")[3:])
        hub_id, _, rest = request.url.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        for (known_id, branch), folder in self.branches.items():
            commit = hashlib.sha1(str(folder).encode()).hexdigest()
            if hub_id == known_id and revision in (branch, commit):
                return self.file(folder / name, commit)
        return httpx2.Response(HTTPStatus.NOT_FOUND)

    def describe(self, owner, name, route=None, _revision=None, subfolder=None):
        folder = self.branches.get((f"{owner}/{name}", "main"))
        if folder is None or subfolder:
            return httpx2.Response(HTTPStatus.NOT_FOUND, headers={"X-Error-Code": "EntryNotFound"})
        if route == "tree":
            files = [{"type": "file", "path": path.name, "size": 1, "oid": "0"} for path in folder.iterdir()]
            return httpx2.Response(HTTPStatus.OK, json=files)
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        return httpx2.Response(HTTPStatus.OK, json={"id": f"{owner}/{name}", "sha": commit})

    def file(self, path, commit):
        if not path.is_file():
            headers = {} if self.is_mirror else {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
            return httpx2.Response(HTTPStatus.NOT_FOUND, headers=headers)
        content = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        return httpx2.Response(HTTPStatus.OK, headers=headers, content=content)


@pytest.fixture
def hub(monkeypatch, model, scratch_adapter, tmp_path):
    """With "team/base", and "team/tuned", which has a template of its own."""
    mock = MockHub()
    tiny.edit_json(scratch_adapter / CONFIG, base_model_name_or_path="team/base")
    (scratch_adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    mock.branches = {("team/base", "main"): model, ("team/tuned", "main"): scratch_adapter}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(mock.answer)))
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)


def download(hub_id, names):
    for name in names:
        huggingface_hub.hf_hub_download(hub_id, name)


@pytest.mark.filterwarnings("ignore:That is an adapter")
@pytest.mark.parametrize(
    ("filled_by", "outage"), [("hub", "unreachable"), ("mirror", 503), ("whole download", "unreachable")]
)
def test_a_full_cache_serves_while_the_hub_is_down(make_engine, model, scratch_adapter, hub, filled_by, outage):
    hub.is_mirror = filled_by == "mirror"
    if filled_by == "whole download":
        for (hub_id, _), folder in hub.branches.items():
            download(hub_id, [path.name for path in folder.iterdir()])
    else:
        make_engine("team/tuned")
    hub.outage = outage
    engine = make_engine("team/tuned")
    assert engine.render("Hi") == "Q: Hi"
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, **tiny.SCORED), model, scratch_adapter)


def test_a_cache_that_may_lack_the_adapters_template_does_not(engine, hub):
    download("team/tuned", [CONFIG, "adapter_model.safetensors"])  # as PEFT does
    hub.outage = 503
    with pytest.raises(LorakitError, match=r"is not in the local cache.*HF_HUB_OFFLINE"):
        engine.load_adapter("a", "team/tuned")


def test_nor_does_one_that_may_lack_its_end_tokens(engine, scratch_adapter, hub):
    tiny.edit_json(scratch_adapter / CONFIG, base_model_name_or_path=None)
    tiny.make_tokenizer().save_pretrained(scratch_adapter)
    GenerationConfig(eos_token_id=7).save_pretrained(scratch_adapter)
    download("team/tuned", [CONFIG, "adapter_model.safetensors"])
    AutoTokenizer.from_pretrained("team/tuned")
    hub.outage = 503
    with pytest.raises(LorakitError, match=r"generation_config\.json .* not in the local cache.*HF_HUB_OFFLINE"):
        engine.load_adapter("a", "team/tuned")


def test_a_base_that_transformers_fetched_serves(make_engine, model, hub):
    AutoModelForCausalLM.from_pretrained("team/base")
    AutoTokenizer.from_pretrained("team/base")
    hub.outage = "unreachable"
    tiny.assert_equals_peft(make_engine("team/base").generate(tiny.TEXT, **tiny.SCORED), model, None)


def test_a_download_without_the_readme_serves(engine, scratch_adapter, hub):
    tiny.edit_json(scratch_adapter / CONFIG, base_model_name_or_path=None)
    huggingface_hub.snapshot_download("team/tuned", ignore_patterns="README.md")
    hub.outage = "unreachable"
    engine.load_adapter("a", "team/tuned")
    assert engine.render("Hi", adapter="a") == "Q: Hi"


def test_a_download_that_left_the_template_out_does_not(engine, hub):
    huggingface_hub.snapshot_download("team/tuned", ignore_patterns="*.jinja")
    hub.outage = 503
    with pytest.raises(LorakitError, match=r"chat_template\.jinja .* not in the local cache"):
        engine.load_adapter("a", "team/tuned")


def test_unsloths_mark_is_no_revision(make_engine, model, scratch_adapter, hub):
    tiny.edit_json(scratch_adapter / CONFIG, revision="unsloth")
    engine = make_engine(None, adapters={"a": scratch_adapter})
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, scratch_adapter)


def test_the_bases_revision_is_the_one_that_the_adapter_names(make_engine, draft_model, scratch_adapter, hub, tmp_path):
    hub.branches["team/base", "v2"] = draft_model
    on_main = shutil.copytree(scratch_adapter, tmp_path / "on_main")
    tiny.edit_json(scratch_adapter / CONFIG, revision="v2")
    adapters = {"a": scratch_adapter}
    completion = make_engine(None, adapters=adapters).generate(tiny.TEXT, adapter="a", **tiny.SCORED)
    tiny.assert_equals_peft(completion, draft_model, scratch_adapter)

    make_engine("team/base@v2", adapters=adapters)  # with no warning
    with pytest.warns(LorakitWarning, match="trained on revision v2 of team/base, not on main"):
        make_engine("team/base", adapters=adapters)
    with pytest.raises(LorakitError, match="trained on several: main, v2"):
        make_engine(None, adapters=adapters | {"b": on_main})
