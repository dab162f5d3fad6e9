import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from lorakit import Engine, LorakitError, LorakitWarning
from lorakit.lora.conversion import convert
from lorakit.lora.source import open_source

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def answer(engine, name):
    return tiny.essence(engine.generate(tiny.TEXT, adapter=name, **tiny.SCORED))


def assert_reads_as(engine, source, name):
    engine.load_adapter("a", source)
    assert answer(engine, "a") == answer(engine, name)


@pytest.mark.parametrize("name", [WEIGHTS, CONFIG])
def test_a_file_of_the_adapter_stands_for_it(engine, adapters, name):
    assert_reads_as(engine, str(adapters["wide"] / name), "wide")


def test_a_training_folder_says_which_checkpoint_it_takes(engine, adapters, tmp_path):
    for step, name in ((20, "narrow"), (100, "wide"), (9, "plain")):
        shutil.copytree(adapters[name], tmp_path / f"checkpoint-{step}")
        (tmp_path / f"checkpoint-{step}" / "training_args.bin").write_bytes(b"not weights")
    (tmp_path / "checkpoint-200").mkdir()  # still being saved
    with pytest.warns(LorakitWarning, match="checkpoint-100, its latest"):
        assert_reads_as(engine, tmp_path, "wide")
    (tmp_path / "checkpoint-100/trainer_state.json").write_text('{"best_model_checkpoint": "/elsewhere/checkpoint-20"}')
    with pytest.warns(LorakitWarning, match="checkpoint-20, its best_model_checkpoint"):
        assert_reads_as(engine, tmp_path, "narrow")
    shutil.copytree(adapters["plain"], tmp_path, dirs_exist_ok=True)
    assert_reads_as(engine, tmp_path, "plain")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "config",
    [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}, {"trainable_token_indices": [50]}],
    ids=str,
)
def test_a_live_model_is_copied_so_that_training_can_go_on(engine, model, config):
    tuned = tiny.make_tuned(model, **config)
    engine.load_adapter("live", tuned)
    completion = engine.generate(tiny.TEXT, adapter="live", **tiny.SCORED)
    assert tiny.distance(completion, tuned) < 1e-3
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter *= 1.5
    assert answer(engine, "live") == tiny.essence(completion)


def test_a_pickle_is_read_only_when_named(make_engine, engine, scratch_adapter):
    torch.save(load_file(scratch_adapter / WEIGHTS), scratch_adapter / "adapter_model.bin")
    (scratch_adapter / WEIGHTS).unlink()
    assert_reads_as(engine, scratch_adapter, "plain")
    served = make_engine(adapters=None, adapter_dir=scratch_adapter.parent)
    assert served.adapters == []
    with pytest.raises(LorakitError, match="adapters convert"):
        served.generate("Hello", adapter="scratch")


def test_a_pickle_runs_no_code(engine, scratch_adapter):
    marker = scratch_adapter / "ran"

    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"weight": Payload()}, scratch_adapter / "adapter_model.bin")
    with pytest.raises(LorakitError, match="holds code or objects"):
        engine.load_adapter("a", scratch_adapter / "adapter_model.bin")
    assert not marker.exists()


def test_mlx_layout(engine, adapters, tmp_path):
    def rename(key):
        return key.removeprefix("base_model.model.").replace("A.weight", "a").replace("B.weight", "b")

    tensors = load_file(adapters["plain"] / WEIGHTS)
    save_file(
        {rename(key): tensor.T.contiguous() for key, tensor in tensors.items()}, tmp_path / "adapters.safetensors"
    )
    config = {"fine_tune_type": "lora", "iters": 100, "lora_parameters": {"rank": 4, "scale": 2.0, "dropout": 0.0}}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    assert_reads_as(engine, tmp_path, "plain")


@pytest.mark.parametrize("tied", [False, True])
def test_mlx_lora_on_the_embedding_acts_on_a_tied_head_too(make_engine, tmp_path, tied):
    model = tiny.make_model(tmp_path / "model", tie_word_embeddings=tied)
    down, up = 0.05 * torch.randn(tiny.VOCABULARY, 4), 0.05 * torch.randn(4, 72)
    tensors = {"model.embed_tokens.lora_a": down, "model.embed_tokens.lora_b": up}
    save_file(tensors, tmp_path / "adapters.safetensors")
    (tmp_path / CONFIG).write_text(json.dumps({"lora_parameters": {"rank": 4, "scale": 20.0}}))
    fused = tiny.oracle(model)
    fused.model.embed_tokens.weight.data += 20 * down @ up
    with pytest.raises(LorakitError, match="--model"):
        convert(open_source(tmp_path), tmp_path / "converted")
    convert(open_source(tmp_path), tmp_path / "converted", model=str(model))
    engine = make_engine(model, adapters={"mlx": tmp_path, "converted": tmp_path / "converted"})
    assert tiny.distance(engine.generate(tiny.TEXT, adapter="mlx", **tiny.SCORED), fused) < 1e-3
    assert answer(engine, "converted") == answer(engine, "mlx")


@pytest.mark.parametrize("claimed", [None, "/gone/model", "gone"])
def test_an_odd_base_name_is_judged_by_shapes(engine, scratch_adapter, claimed):
    tiny.edit_json(scratch_adapter / CONFIG, base_model_name_or_path=claimed)
    assert_reads_as(engine, scratch_adapter, "plain")


@pytest.mark.parametrize("name", ["revision", "subfolder"])
def test_a_number_for_a_revision_or_subfolder_is_refused(engine, adapters, name):
    with pytest.raises(LorakitError, match=f"{name} must be a"):
        engine.load_adapter("it", adapters["plain"], **{name: 500})


def test_an_adapter_in_the_models_place_brings_its_base(engine, model, adapters, tmp_path):
    folder = shutil.copytree(adapters["wide"], tmp_path / "wide")
    shutil.copy(model / "config.json", folder)
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    with pytest.warns(LorakitWarning, match="is an adapter"):
        implied = Engine(folder, device="cpu")
    with implied:
        assert (implied.model, implied.adapters) == (str(model), ["wide"])
        assert tiny.essence(implied.generate(tiny.TEXT, **tiny.SCORED)) == answer(engine, "wide")
        assert answer(implied, None) == answer(engine, None)
        assert (implied.render("Hi"), implied.render("Hi", adapter=None)) == ("Q: Hi", engine.render("Hi"))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)
fuzzed = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])


def assert_loads_and_runs_or_is_refused(engine, folder):
    try:
        engine.load_adapter("a", folder)
    except LorakitError as error:
        message = str(error)
    else:
        (completion,) = engine.generate([[5, 6]], adapter="a", max_tokens=1)
        assert completion.error is None or "NaN" in completion.error
        return
    assert str(folder) in message


@fuzzed
@given(data=st.data())
def test_fuzzed_configs(engine, adapters, scratch_adapter, data):
    fields = json.loads((adapters["plain"] / CONFIG).read_text())
    changes = data.draw(st.dictionaries(st.sampled_from(sorted(fields)), JSON, min_size=1, max_size=2))
    (scratch_adapter / CONFIG).write_text(json.dumps(fields | changes))
    assert_loads_and_runs_or_is_refused(engine, scratch_adapter)


@fuzzed
@given(
    edits=st.lists(st.tuples(st.integers(0, 4000), st.binary(max_size=3), st.integers(0, 3)), min_size=1, max_size=3)
)
def test_fuzzed_bytes(engine, adapters, scratch_adapter, edits):
    content = bytearray((adapters["plain"] / WEIGHTS).read_bytes())
    for place, new, length in edits:
        content[place : place + length] = new
    (scratch_adapter / WEIGHTS).write_bytes(content)
    assert_loads_and_runs_or_is_refused(engine, scratch_adapter)


MODULES = ["lm_head", "model.embed_tokens", "model.norm", "model.layers.0.self_attn.k_proj", "model.layers.0"]
ROLES = ["weight", "bias", "lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_embedding_A", "lora_embedding_B"]
ROLES += ["lora_magnitude_vector", "base_layer.weight", "token_adapter.trainable_tokens_delta"]
KEYS = st.builds("base_model.model.{}.{}".format, st.sampled_from(MODULES), st.sampled_from(ROLES))
SHAPES = st.lists(st.sampled_from([0, 1, 4, 24, 72, 300, 302]), max_size=2)


@fuzzed
@given(extras=st.dictionaries(KEYS, SHAPES, min_size=1, max_size=3), tokens=st.sampled_from([None, [5], [300], [900]]))
def test_fuzzed_tensors(engine, adapters, scratch_adapter, extras, tokens):
    tensors = load_file(adapters["plain"] / WEIGHTS) | {key: torch.ones(shape) for key, shape in extras.items()}
    save_file(tensors, scratch_adapter / WEIGHTS)
    tiny.edit_json(scratch_adapter / CONFIG, trainable_token_indices=tokens)
    assert_loads_and_runs_or_is_refused(engine, scratch_adapter)
