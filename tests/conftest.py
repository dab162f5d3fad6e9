import importlib.util
import os
import shutil
import signal
import sys
import time
from functools import cache
from pathlib import Path

# Triton reads this when it is imported, which peft does. Without a GPU, its interpreter runs our kernels.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # which TRL sends when a trainer is made

import pytest
import tiny
import tiny_tasks
import tiny_vision
import torch
import transformers
from agent_samples import AGENT_TEMPLATE
from hypothesis import settings

import lorakit.backends.cpu
from lorakit import Engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--require-compiled", action="store_true", help="fail if the compiled core is missing")
    parser.addoption("--core", type=Path, help="a folder with another build of the compiled core")


def pytest_configure(config):
    # A script's background jobs start with SIGINT ignored, and pass that on. The tests of Ctrl-C would then hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if folder := config.getoption("--core"):
        (library,) = folder.glob("_core*.so")
        spec = importlib.util.spec_from_file_location("lorakit.backends.cpu._core", library)
        sys.modules[spec.name] = lorakit.backends.cpu._core = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(lorakit.backends.cpu._core)
    if importlib.util.find_spec("lorakit.backends.cpu._core") is None:
        if config.getoption("--require-compiled"):
            raise pytest.UsageError("lorakit was installed without its compiled core")
        config.addinivalue_line("filterwarnings", "ignore:Running on the slow reference backend")


@pytest.fixture(scope="session")
def compiled():
    return pytest.importorskip("lorakit.backends.cpu._core")


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    if request.param == "cpu":
        request.getfixturevalue("compiled")
    return request.param


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def adapters(model, tmp_path_factory):
    """Three adapters that differ in rank, scale and targets, in one folder."""
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "plain": tiny.make_adapter(model, folder / "plain", seed=1),
        "wide": tiny.make_adapter(model, folder / "wide", seed=2, r=19, use_rslora=True),
        "narrow": tiny.make_adapter(model, folder / "narrow", seed=3, r=1, target_modules=["k_proj", "up_proj"]),
    }


@pytest.fixture(scope="session")
def draft_model(model, tmp_path_factory):
    """The model with noise on its weights, so that it guesses right often and not always."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("draft") / "model")
    noise = torch.Generator().manual_seed(0)
    tiny.edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {key: each + 0.005 * torch.randn(each.shape, generator=noise) for key, each in tensors.items()},
    )
    return folder


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    @cache
    def make(family):
        model = tiny_vision.Model(tmp_path_factory.mktemp(family), family)
        folder = tmp_path_factory.mktemp("adapters")
        model.adapters = {
            "everywhere": model.make_adapter(folder / "everywhere", 1, target_modules="all-linear"),
            "language": model.make_adapter(
                folder / "language", 2, target_modules=r".*(text|language)_model.*(up|o)_proj"
            ),
        }
        return model

    return make


@pytest.fixture(params=tiny_vision.FAMILIES)
def seeing(request, vision_models):
    return vision_models(request.param)


@pytest.fixture
def tiled(vision_models):
    return vision_models("idefics3")


@pytest.fixture
def open_seeing(make_engine):
    return lambda model, **options: make_engine(model.folder, adapters=model.adapters, **options)


@pytest.fixture
def scratch_adapter(adapters, tmp_path):
    """A copy of "plain" that a test may damage."""
    return shutil.copytree(adapters["plain"], tmp_path / "scratch")


@pytest.fixture
def make_engine(model, adapters):
    engines = []

    def make(source=model, **options):
        defaults = {"device": "cpu", "speculative": "off", "adapters": adapters if source == model else None}
        engines.append(Engine(source, **defaults | options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def before_forward(monkeypatch):
    """Calls a function with each batch, in the middle of its step."""
    from lorakit.models.decoder import Decoder

    logits = Decoder.logits

    def install(callback):
        def patched(self, ops, batch):
            callback(batch)
            return logits(self, ops, batch)

        monkeypatch.setattr(Decoder, "logits", patched)

    return install


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.002)

    return wait


@pytest.fixture(scope="session")
def task_adapters(model, tmp_path_factory):
    """A classifier with named labels, a reward model and an embedding adapter, in one folder."""
    folder = tmp_path_factory.mktemp("task_adapters")
    mood = tiny_tasks.make_classifier(model, folder / "mood")
    tiny_tasks.write_json(mood / "config.json", {"id2label": dict(enumerate(tiny_tasks.LABELS))})
    return {
        "mood": mood,
        "reward": tiny_tasks.make_classifier(model, folder / "reward", labels=1, seed=2, use_dora=True),
        "search": tiny_tasks.make_embedder(model, folder / "search", seed=3),
    }


@pytest.fixture
def make_task_engine(make_engine, adapters, task_adapters):
    return lambda **options: make_engine(adapters={"plain": adapters["plain"], **task_adapters}, **options)


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """A tiny model whose template has thoughts and tools."""
    folder = tiny.make_model(tmp_path_factory.mktemp("agent"), vocab_size=304, max_position_embeddings=2048)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = AGENT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def versatile_options(agent_model, tmp_path_factory):
    """For an engine on the agent's model, with an adapter for each task."""
    folder = tmp_path_factory.mktemp("versatile")
    adapters = {
        "plain": tiny.make_adapter(agent_model, folder / "plain"),
        "mood": tiny_tasks.make_classifier(agent_model, folder / "mood"),
        "search": tiny_tasks.make_embedder(agent_model, folder / "search"),
    }
    return {"device": "cpu", "speculative": "off", "adapters": adapters}
