import json
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def zero_ups(folder):
    tiny.edit_tensors(folder / WEIGHTS, lambda tensors: {key: tensors[key] * ("lora_B" not in key) for key in tensors})


def test_list_shows_each_adapter_and_what_is_wrong_with_it(run, adapters, tmp_path):
    folder = shutil.copytree(adapters["plain"].parent, tmp_path / "adapters")
    (folder / "plain" / WEIGHTS).write_bytes(b"")
    tiny.edit_json(folder / "wide" / CONFIG, base_model_name_or_path="team/small")
    narrow, plain, wide = json.loads(run("adapters", "list", "--json", "--model", "team/large").out)
    assert (narrow["name"], narrow["ranks"], narrow["targets"]) == ("narrow", [1], ["k_proj", "up_proj"])
    assert "is empty" in plain["error"]
    assert (wide["kind"], wide["suspicious"]) == (["rsLoRA"], ["It was trained on team/small, not on team/large."])
    shown = run("adapters", "list", folder).out
    assert all(text in shown for text in ("rsLoRA", "k_proj, up_proj", "is empty"))


def test_inspect_gives_the_size_of_pefts_own_update(run, model, adapters):
    description = json.loads(run("adapters", "inspect", adapters["wide"], "--json").out)
    module = tiny.oracle(model, adapters["wide"]).base_model.model.model.layers[1].mlp.up_proj
    expected = float(module.get_delta_weight("default").norm())
    assert description["update_norms"]["1"]["mlp.up_proj"] == pytest.approx(expected, rel=1e-5)
    assert description["suspicious"] == []
    assert f"{expected:.3f}" in run("adapters", "inspect", adapters["wide"]).out


def test_a_name_means_the_adapter_that_list_shows(run, adapters, tmp_path, monkeypatch):
    shutil.copytree(adapters["wide"], tmp_path / "mine" / "sql")  # a bundled adapter has that name too
    monkeypatch.setenv("LORAKIT_ADAPTER_DIR", "mine")
    (listed,) = json.loads(run("adapters", "list", "--json").out)
    assert json.loads(run("adapters", "inspect", "sql", "--json").out)["path"] == listed["path"]


def test_an_untrained_adapter_is_suspicious_and_fails_verification(run, scratch_adapter):
    zero_ups(scratch_adapter)
    assert "all zero in every module" in run("adapters", "inspect", scratch_adapter).out
    result = run("adapters", "verify", scratch_adapter)
    assert (result.code, "changes nothing" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("config", "vocabulary"),
    [
        ({"use_dora": True}, None),
        ({"alora_invocation_tokens": [3, 4]}, None),
        ({"trainable_token_indices": [301]}, 302),
    ],
    ids=str,
)
def test_verify_passes_what_matches(run, model, tmp_path, config, vocabulary):
    adapter = tiny.make_adapter(tiny.oracle(model, vocabulary=vocabulary), tmp_path / "a", **config)
    transformers.logging.enable_progress_bar()
    result = run("adapters", "verify", adapter, "--json")
    assert "Loading weights" not in result.err
    report = json.loads(result.out)
    assert (result.code, report["ok"]) == (0, True)
    assert report["largest_difference"] < 1e-4 < 0.05 < report["distance_from_base"]


def test_verify_catches_a_scale_that_is_five_percent_off(run, adapters, monkeypatch):
    from lorakit.lora.config import AdapterConfig

    scale_of = AdapterConfig.scale_of
    monkeypatch.setattr(AdapterConfig, "scale_of", lambda self, module: 1.05 * scale_of(self, module))
    result = run("adapters", "verify", adapters["plain"])
    assert (result.code, "does not match" in result.out) == (1, True)


def test_verify_gives_peft_the_pickle_that_was_named_and_not_its_neighbour(run, scratch_adapter):
    torch.save(load_file(scratch_adapter / WEIGHTS), scratch_adapter / "adapter_model.bin")
    zero_ups(scratch_adapter)
    assert run("adapters", "verify", scratch_adapter / "adapter_model.bin").code == 0


def test_verify_reports_a_refusal_as_json_too(run, scratch_adapter):
    (scratch_adapter / WEIGHTS).write_bytes(b"")
    result = run("adapters", "verify", scratch_adapter, "--json")
    assert (result.code, json.loads(result.out)["ok"], "is empty" in result.err) == (1, False, True)


def test_convert_turns_a_compiled_pickle_into_what_peft_saves(run, model, tmp_path):
    settings = {"use_dora": True, "target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]}
    source = tiny.make_adapter(model, tmp_path / "source", **settings)
    original = {key: tensor.clone() for key, tensor in load_file(source / WEIGHTS).items()}
    torch.save({f"_orig_mod.{key}": tensor for key, tensor in original.items()}, source / "adapter_model.bin")
    (source / WEIGHTS).unlink()
    (source / "chat_template.jinja").write_text("mine")
    assert run("adapters", "convert", source, "out").code == 0
    torch.testing.assert_close(load_file(tmp_path / "out" / WEIGHTS), original, rtol=0, atol=0)
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "mine"


def test_peft_loads_a_converted_mlx_adapter(run, model, tmp_path):
    (tmp_path / "mlx").mkdir()
    generator = torch.Generator().manual_seed(0)
    down, up = (0.1 * torch.randn(shape, generator=generator) for shape in ((72, 4), (4, 24)))
    module = "model.layers.1.self_attn.v_proj"
    save_file({f"{module}.lora_a": down, f"{module}.lora_b": up}, tmp_path / "mlx" / "adapters.safetensors")
    (tmp_path / "mlx" / CONFIG).write_text(
        json.dumps({"model": str(model), "lora_parameters": {"rank": 4, "scale": 20.0}})
    )
    assert run("adapters", "convert", "mlx", "out").code == run("adapters", "verify", "mlx").code == 0
    update = tiny.oracle(model, tmp_path / "out").base_model.model.get_submodule(module).get_delta_weight("default")
    torch.testing.assert_close(update, 20 * (down @ up).T)


def test_convert_never_overwrites_and_leaves_nothing_when_it_fails(run, scratch_adapter, tmp_path):
    before = (scratch_adapter / WEIGHTS).read_bytes()
    for output in (scratch_adapter, scratch_adapter / WEIGHTS):
        assert "already exists" in run("adapters", "convert", scratch_adapter, output).err
    assert (scratch_adapter / WEIGHTS).read_bytes() == before
    (scratch_adapter / WEIGHTS).write_bytes(before[:-9])
    assert "half-written" in run("adapters", "convert", scratch_adapter, "out").err
    assert [path.name for path in tmp_path.iterdir()] == ["scratch"]


@pytest.mark.parametrize(("output", "message"), [("out.ONNX", "not a .onnx file"), ("a.safetensors", "folder")])
def test_convert_refuses_the_name_of_a_file(run, adapters, tmp_path, output, message):
    result = run("adapters", "convert", adapters["plain"], output)
    assert (result.code, message in result.err, list(tmp_path.iterdir())) == (1, True, [])


def test_tinkers_head_is_read_converted_and_verified(run, engine, model, tmp_path):
    clean = tiny.make_adapter(model, tmp_path / "clean", target_modules=[*tiny.PROJECTIONS, "lm_head"])
    tinker = shutil.copytree(clean, tmp_path / "tinker")
    tiny.edit_json(tinker / CONFIG, target_modules="all-linear")
    pairs = {key: tensor for key, tensor in load_file(clean / WEIGHTS).items() if "lora" in key}
    save_file({key.replace("lm_head", "model.unembed_tokens"): pairs[key] for key in pairs}, tinker / WEIGHTS)
    engine.load_adapter("a", tinker)
    tiny.assert_equals_peft(engine.generate(tiny.TEXT, adapter="a", **tiny.SCORED), model, clean)
    assert run("adapters", "verify", tinker).code == 0


def test_verify_and_inspect_say_when_the_base_is_the_wrong_one(run, adapters, draft_model):
    for command in ("verify", "inspect"):
        shown = run("adapters", command, adapters["plain"], "--model", draft_model).out
        assert "whose weights differ" in " ".join(shown.split())


def test_load_and_unload_on_a_running_server(run, make_engine, adapters, tmp_path):
    shutil.copytree(adapters["plain"].parent, tmp_path / "runs")
    engine = make_engine(adapters=None)
    url = ["--url", engine.serve(port=0, api_key="user", admin_key="boss", allow_folder=tmp_path).url]
    for keys, message in (([], "Give it with --api-key"), (["--api-key", "user"], "--admin-key")):
        result = run("adapters", "load", "runs/plain", *url, *keys)
        assert (result.code, message in result.err) == (1, True)
    url += ["--admin-key", "boss"]
    for arguments in (["runs/plain"], ["one=runs/plain"], ["one", "runs/wide"]):
        assert run("adapters", "load", *arguments, *url).code == 0
    assert engine.adapters == ["one", "plain"]
    expected = make_engine().generate("Hello", adapter="wide", max_tokens=8)
    assert engine.generate("Hello", adapter="one", max_tokens=8).text == expected.text
    assert "not in the server's adapter folders" in run("adapters", "load", adapters["narrow"], *url).err
    assert "Did you mean 'plain'" in run("adapters", "unload", "plian", *url).err
    assert (run("adapters", "unload", "plain", *url).code, engine.adapters) == (0, ["one"])


def test_verify_says_what_quantising_does(run, adapters, compiled):
    rounded = json.loads(run("adapters", "verify", adapters["plain"], "--quantize", "int8", "--json").out)["quantized"]
    assert 1e-4 < rounded["mean_difference"] < rounded["largest_difference"] < rounded["mean_distance_from_base"]
    assert 0.8 < rounded["same_likeliest_token"] <= 1
    assert "On an int8 base" in run("adapters", "verify", adapters["plain"], "--quantize", "int8").out
