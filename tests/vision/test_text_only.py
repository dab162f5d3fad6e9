"""Models whose towers lorakit does not run."""

import pytest
import tiny
import tiny_towers
from tiny_vision import TOWER

from lorakit import LorakitError


@pytest.mark.parametrize(
    ("model_type", "text_type", "towers", "text"),
    [
        ("llava_next", "granite", {"vision_config": TOWER | {"num_attention_heads": 2}}, {"logits_scaling": 3.0}),
        ("qwen2_audio", "qwen2", {"audio_config": {"d_model": 20, "encoder_layers": 1, "encoder_ffn_dim": 8}}, {}),
    ],
)
def test_the_text_of_another_model_with_towers_is_fast(
    make_engine, compiled, tmp_path, model_type, text_type, towers, text
):
    folder = tiny_towers.make_wrapper(tmp_path / "model", model_type, text_type, towers, **text)
    engine = make_engine(folder, backend="cpu")
    tiny_towers.check_text_only(engine, folder, tmp_path / "adapter")
    tiny.edit_tensors(
        tmp_path / "adapter" / "adapter_model.safetensors",
        lambda saved: {key.replace("_tower.", "_tower.nowhere."): saved[key] for key in saved},
    )
    with pytest.raises(LorakitError, match=r"nowhere.* matches no module"):
        engine.load_adapter("it", tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:.*runs on transformers' own layers")
def test_with_another_language_model_its_text_runs_on_transformers_layers(make_engine, tmp_path):
    towers = {"vision_config": TOWER | {"num_attention_heads": 2}}
    folder = tiny_towers.make_wrapper(tmp_path / "model", "llava", "olmo2", towers)
    tiny_towers.check_text_only(make_engine(folder), folder, tmp_path / "adapter")
