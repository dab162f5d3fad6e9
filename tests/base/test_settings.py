"""Settings are declared once, and everything else follows the declaration."""

import inspect
import runpy
from pathlib import Path

import pytest
import torch

from lorakit import Engine, LorakitError, Request
from lorakit.base.options import EngineOptions
from lorakit.base.settings import CHAT_SETTINGS, Sampling
from lorakit.server.options import ServerOptions

ROOT = Path(__file__).parents[2]


def test_the_generated_files_are_current():
    script = runpy.run_path(str(ROOT / "docs" / "scripts" / "make_settings.py"))
    assert script["KEYWORDS"].read_text("utf-8") == script["keywords"](), "Run `make generated`."
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "Run `make generated`."


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (Engine.__init__, EngineOptions.declared()),
        (Engine.chat, CHAT_SETTINGS),
        (Engine.generate, Sampling.declared()),
        (Engine.serve, ServerOptions.declared()),
        (Request.__init__, CHAT_SETTINGS),
    ],
)
def test_signatures_and_docstrings_list_the_settings(function, settings):
    docstring = " ".join(function.__doc__.split())
    for name, setting in settings.items():
        assert name in inspect.signature(function).parameters
        assert f"{name}: {setting.meaning}" in docstring


@pytest.mark.parametrize(
    ("given", "tokens"),
    [(4096, 4096), ("4096", 4096), ("32k", 32_000), ("32K", 32_768), ("25.6k", 25_600), ("1M", 1_048_576)],
)
@pytest.mark.parametrize("name", ["max_model_len", "kv_cache_tokens", "max_batch_tokens"])
def test_token_counts_are_spelt_as_in_vllm(name, given, tokens):
    assert getattr(EngineOptions.parse({name: given}), name) == tokens


@pytest.mark.parametrize("given", ["", "k", "32kb", "-1", "0", "1.5", "0.0001k", "9" * 5000, True])
def test_a_bad_token_count_names_its_option(given):
    with pytest.raises(LorakitError, match="max_model_len must be") as caught:
        EngineOptions.parse({"max_model_len": given})
    assert caught.value.field == "max_model_len"


@pytest.mark.parametrize(("given", "dtype"), [("half", "float16"), ("float", "float32"), (torch.half, "float16")])
def test_dtypes_have_their_usual_aliases(given, dtype):
    assert EngineOptions.parse({"dtype": given}).dtype == dtype


def test_keys_stay_out_of_the_repr():
    assert "hunter2" not in repr(ServerOptions.parse({"api_key": "hunter2", "admin_key": ["hunter2"]}))
