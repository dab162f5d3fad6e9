"""How long the context is under each kind of RoPE scaling."""

import pytest
import tiny
from transformers import AutoConfig

from lorakit import LorakitError
from lorakit.models import rope


def scaling(kind, factor, original=None, **others):
    parameters = {"rope_type": kind, "rope_theta": 100.0, "factor": factor, **others}
    return parameters | ({"original_max_position_embeddings": original} if original else {})


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"short_factor": [1.0] * 6, "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]}


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": scaling("yarn", 4.0, 32)},
        {"rope_parameters": scaling("linear", 4.0)},
        {"rope_parameters": scaling("llama3", 4.0, 32, **LLAMA3)},
        {"rope_parameters": scaling("longrope", 4.0, 32, **LONG_ROPE)},
        pytest.param(
            {"rope_parameters": scaling("yarn", 4.0, 32), "hidden_act": "relu"},
            marks=pytest.mark.filterwarnings("ignore:.*transformers' own layers"),
        ),
    ],
    ids=["yarn", "linear", "llama3", "longrope", "yarn on transformers' layers"],
)
def test_scaling_lengthens_a_context_that_the_config_left_alone(make_engine, tmp_path, config):
    model = tiny.make_model(tmp_path, max_position_embeddings=32, **config)
    engine = make_engine(model)
    tiny.assert_equals_peft(engine.generate(tiny.tokens(116), **tiny.SCORED), model)
    with pytest.raises(LorakitError, match="context holds 128"):
        engine.generate(tiny.tokens(117), **tiny.SCORED)


GEMMA3 = {"full_attention": scaling("linear", 8.0), "sliding_attention": {"rope_type": "default"}}


@pytest.mark.parametrize(
    ("model_type", "stated", "parameters", "context"),
    [
        ("qwen3", 40960, scaling("yarn", 4.0, 32768), 131072),
        ("qwen2", 32768, scaling("yarn", 4.0), 131072),
        ("qwen2", 131072, scaling("yarn", 4.0, 32768), 131072),
        ("qwen2", 131072, scaling("yarn", 2.0, 32768), 131072),
        ("qwen2", 131072, scaling("yarn", None, 32768), 131072),
        ("llama", 131072, scaling("llama3", 32.0, 8192, **LLAMA3), 131072),
        ("llama", 4096, scaling("dynamic", 4.0), 4096),
        ("gemma3_text", 131072, GEMMA3, 131072),
        ("gemma3_text", 32768, GEMMA3 | {"full_attention": scaling("yarn", 4.0, 32768)}, 131072),
    ],
)
def test_the_context_of_a_config(model_type, stated, parameters, context):
    config = AutoConfig.for_model(model_type, max_position_embeddings=stated, rope_parameters=parameters)
    assert rope.lengths(config).context == context


def test_the_older_spelling_in_model_cards_is_read(make_engine, tmp_path):
    model = tiny.make_model(tmp_path, "qwen2", max_position_embeddings=32)
    older = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    tiny.edit_json(model / "config.json", rope_parameters=None, rope_theta=100.0, rope_scaling=older)
    engine = make_engine(model, max_model_len=128)
    tiny.assert_equals_peft(engine.generate(tiny.tokens(116), **tiny.SCORED), model)


def test_asking_for_more_of_dynamic_rope_names_the_cause(make_engine, tmp_path):
    model = tiny.make_model(tmp_path, max_position_embeddings=32, rope_parameters=scaling("dynamic", 4.0))
    with pytest.raises(LorakitError, match=r"context is 32 tokens.*dynamic RoPE"):
        make_engine(model, max_model_len=128)
