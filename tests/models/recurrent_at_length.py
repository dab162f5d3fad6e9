"""The recurrent families at 4,000 tokens, with the published sizes of heads and states. `make test-recurrent`."""

from dataclasses import replace

import pytest
import tiny
import tiny_recurrent
import torch

from lorakit.backends import devices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LONG = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 8192, "initializer_range": 0.06}
DELTA_NET = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
MAMBA = {"head_dim": 64, "mamba_n_heads": 8, "mamba_n_groups": 1, "mamba_d_state": 128, "mamba_chunk_size": 64}
SIZES = {
    "lfm2": {"head_dim": 64, "conv_bias": False},
    "lfm3": {"head_dim": 128, "sliding_window": 256},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET,
    "granite_h": MAMBA,
    "granite_h_moe": MAMBA,
}
PROMPT = tiny.tokens(4000)


@pytest.fixture(scope="module", params=SIZES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = LONG | SIZES[request.param]
    model = tiny_recurrent.make_model(folder / "model", request.param, dtype=torch.bfloat16, **config)
    return model, tiny.make_adapter(model, folder / "adapter", target_modules=tiny_recurrent.PROJECTIONS)


def answer(make_engine, saved, **options):
    engine = make_engine(saved[0], adapters={"a": saved[1]}, max_batch_tokens=300, **options)
    return engine.generate(PROMPT, adapter="a", **tiny.SCORED)


@pytest.mark.parametrize("way", ["cpu", "reference", "reference in chunks"])
def test_float32_equals_peft(make_engine, monkeypatch, saved, way):
    if way == "reference in chunks":  # as on a GPU
        monkeypatch.setattr(devices, "profile_of", lambda device: replace(devices.CPU, batches_operations=True))
    done = answer(make_engine, saved, backend=way.split()[0], dtype="float32")
    distance = tiny.distance(done, tiny.oracle(*saved))
    print(f"largest difference {distance:.1e}")
    assert distance < 1e-3
    assert tiny.distance(done, tiny.oracle(saved[0])) > 0.05


def prompt_scores(model, tokens):
    return tiny.oracle_logprobs(model, tokens)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def test_integers_are_closer_to_float32_than_pefts_bfloat16(make_engine, saved):
    """Ours over the whole prompt. PEFT's is over its start, since most processors are slow in bfloat16."""
    exact = prompt_scores(tiny.oracle(*saved), PROMPT)
    ours = torch.tensor(answer(make_engine, saved, backend="cpu").prompt_logprobs[1:])
    theirs = prompt_scores(tiny.oracle(*saved, torch.bfloat16), PROMPT[:300])
    our_error = (ours - exact).abs().mean()
    their_error = (theirs - exact[: len(theirs)]).abs().mean()
    print(f"mean difference {our_error:.1e}, and PEFT's in bfloat16 {their_error:.1e}")
    assert our_error < their_error / 2
