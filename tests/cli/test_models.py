import json
import runpy
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_types

from lorakit.engine.sizes import cache_costs
from lorakit.models.families import FAMILIES

DOCS = Path(__file__).parents[2] / "docs"


def config_only(folder, model_type, **changes):
    tiny_types.make_config(model_type, **changes).save_pretrained(folder)
    return folder


def test_the_docs_list_the_families_that_the_code_has():
    page = runpy.run_path(str(DOCS / "scripts" / "make_families.py"))["page"]()
    assert (DOCS / "models.md").read_text("utf-8") == page, "Run `make generated`."


def test_every_family_is_listed(run):
    listed = json.loads(run("models", "--json").out)
    assert sorted(name for entry in listed["families"] for name in entry["model_types"]) == sorted(FAMILIES)
    assert "Qwen3: a norm on each head" in run("models").out


@pytest.mark.filterwarnings("ignore:.*transformers' own layers")
@pytest.mark.parametrize(
    ("model_type", "path", "options"),
    [
        ("gemma3_text", "fast", {"dtype": "bfloat16"}),
        ("lfm2", "fast", {}),
        ("mixtral", "fast", {}),
        ("jamba", "slow", {}),
        ("cohere2", "slow", {"dtype": "bfloat16"}),
    ],
)
def test_the_config_alone_tells_the_memory_that_an_engine_takes(run, make_engine, tmp_path, model_type, path, options):
    model = tiny_types.make_model(tmp_path / "model", model_type)
    engine = make_engine(model, **options)
    costs = cache_costs(engine._core.model.decoder)
    (tmp_path / "bare").mkdir()
    shutil.copy(model / "config.json", tmp_path / "bare")

    flags = [f"--{name}={value}" for name, value in options.items()]
    said = json.loads(run("models", tmp_path / "bare", "--json", *flags).out)
    assert (said["path"], said["backend"]) == (path, engine.stats()["backend"])
    assert said["weight_bytes"] == pytest.approx(engine.stats()["weight_bytes"], rel=0.2)
    assert said["cache"]["sequence_bytes"] == {"128": costs.sequence_bytes(128)}
    assert costs.window or costs.slot_bytes or model_type == "mixtral"


def test_it_says_why_a_model_is_slow_or_refused(run, tmp_path):
    slow = run("models", config_only(tmp_path / "slow", "llama", hidden_act="relu")).out
    assert "slow\nIt runs on transformers' own layers, because lorakit's decoder does not have the activation" in slow
    assert "A request of 128 tokens" in slow

    encoder = run("models", config_only(tmp_path / "encoder", "bert", is_decoder=False))
    assert "refused\n" in encoder.out
    assert "not a causal language model" in encoder.out

    tiny.edit_json(tmp_path / "slow" / "config.json", model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    assert json.loads(run("models", tmp_path / "slow", "--json").out)["path"] == "refused"


def test_an_adapter_stands_for_its_base_and_a_missing_model_is_an_error(run, model, adapters, tmp_path):
    assert run("models", adapters["plain"]).out.startswith(f"{model}: fast")
    missing = run("models", tmp_path / "nothing")
    assert (missing.code, "does not exist" in missing.err) == (1, True)
