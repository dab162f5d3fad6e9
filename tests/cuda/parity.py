"""The CUDA backend against PEFT in bfloat16, at Llama-3-8B's widths. It needs a GPU: `make test-gpu` runs it.

The oracle is float32 PEFT, and the measure of what bfloat16 may cost is PEFT's own bfloat16.
With `quantize="nf4"`, PEFT gets the same weights, widened.
"""

import shutil
from contextlib import nullcontext

import pytest
import tiny
import torch
from peft import PeftModel

from lorakit import Engine, Request
from lorakit.base.errors import ModelError
from lorakit.base.hub import Repository
from lorakit.models.checkpoint import Checkpoint, StoredModule
from lorakit.models.formats.nf4 import Nf4Quantizer

# Four layers of the 32, so that the float32 oracle fits on the GPU beside the engine.
SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
}
DEVICE, BACKENDS = "cuda", ["cuda", "reference"]
KINDS = {"plain": {"r": 16}, "wide": {"r": 100, "use_rslora": True, "lora_alpha": 1}, "dora": {"use_dora": True}}

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    assert DEVICE == "cpu" or torch.cuda.is_available(), "torch finds no NVIDIA GPU"
    folder = tmp_path_factory.mktemp("parity")
    with torch.device(DEVICE):
        model = tiny.make_model(folder / "model", dtype=torch.bfloat16, **SHAPE)
        return model, {name: tiny.make_adapter(model, folder / name, **config) for name, config in KINDS.items()}


@pytest.fixture(scope="module", params=[None, "nf4"])
def quantize(request):
    return request.param


@pytest.fixture(scope="module")
def oracles(full, quantize):
    """PEFT with all the adapters, in float32 and in bfloat16."""
    model, adapters = full
    if quantize:
        model = widened_copy(model)
    loaded = []
    for dtype in (torch.float32, torch.bfloat16):
        tuned = PeftModel.from_pretrained(tiny.oracle(model, dtype=dtype).to(DEVICE), adapters["plain"])
        for name, folder in adapters.items():
            tuned.load_adapter(folder, name)
        loaded.append(tuned.eval())
    return loaded


def widened_copy(model):
    checkpoint = Checkpoint(Repository(model, ModelError, None))

    def rounded(key, weight):
        if not key.endswith("_proj.weight"):
            return weight
        module = StoredModule(checkpoint, key.removesuffix(".weight"), *weight.shape, weight.dtype)
        return Nf4Quantizer().read(module).rows(0, len(weight)).to(weight.dtype)

    widened = shutil.copytree(model, model.with_name("widened"))
    for path in widened.glob("*.safetensors"):
        tiny.edit_tensors(path, lambda tensors: {key: rounded(key, each) for key, each in tensors.items()})
    return widened


@pytest.fixture(scope="module", params=BACKENDS)
def engine(full, quantize, request):
    model, adapters = full
    options = {"device": DEVICE, "backend": request.param, "kv_cache_tokens": 2**16, "speculative_tokens": 3}
    with Engine(model, adapters=adapters, quantize=quantize, **options) as opened:
        yield opened


def oracle_scores(oracle, name, completions):
    oracle.set_adapter(name or "default")
    scores = []
    for completion in completions:
        ids, count = torch.tensor([completion.prompt_token_ids + completion.token_ids]), len(completion.token_ids)
        with torch.no_grad(), nullcontext() if name else oracle.disable_adapter():
            logits = oracle(input_ids=ids[:, :-1].to(DEVICE), logits_to_keep=count).logits[0].float()
        scores.append(logits.log_softmax(1).cpu().gather(1, ids[0, -count:, None])[:, 0])
    return torch.cat(scores)


def assert_as_close_as_peft(oracles, completions):
    for name in {completion.adapter for completion in completions}:
        own = [completion for completion in completions if completion.adapter == name]
        got = torch.tensor([score for completion in own for score in completion.logprobs])
        exact, narrow = (oracle_scores(oracle, name, own) for oracle in oracles)
        error, error_of_peft = (got - exact).abs().mean(), (narrow - exact).abs().mean()
        print(f"{name}: off by {error:.4f}, and PEFT's bfloat16 by {error_of_peft:.4f}")
        allowed = 2 * error_of_peft
        assert error <= allowed
        assert name is None or (got - oracle_scores(oracles[0], None, own)).abs().mean() > 3 * allowed


SETTINGS = {"max_tokens": 32, "ignore_eos": True, "logprobs": True}


@pytest.mark.parametrize("count", [1, 7, 40, 300])
def test_mixed_batches_of_each_size(engine, oracles, count):
    names = [*KINDS, None]
    requests = [Request(tiny.tokens(5 + 37 * index % 200, index), adapter=names[index % 4]) for index in range(count)]
    assert_as_close_as_peft(oracles, engine.generate(requests, **SETTINGS))


def test_many_questions_on_a_long_document(engine, oracles):
    document = tiny.tokens(4100, 1)
    prompts = [document + tiny.tokens(9, index) for index in range(32)]
    completions = engine.generate(prompts, adapter="plain", temperature=1.0, top_p=0.9, seed=0, **SETTINGS)
    assert all(completion.cached_tokens >= 4096 for completion in completions[1:])
    assert_as_close_as_peft(oracles, completions)


def test_verified_drafts(engine, oracles):
    steered = {"logit_bias": {5: 40, 6: 40}, "frequency_penalty": 0.5}
    completions = engine.generate([[5, 6] * 9, [5, 5, 6] * 7], adapter="wide", **steered, **SETTINGS)
    assert any(completion.drafted for completion in completions)
    assert_as_close_as_peft(oracles, completions)
