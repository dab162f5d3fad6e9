"""Each family with experts against transformers with PEFT, and against itself."""

import shutil

import pytest
import tiny
import tiny_experts
import torch

from lorakit import Engine, LorakitError, Request
from lorakit.engine.speculation.assembly import traffic_of
from lorakit.engine.speculation.costs import DraftEstimate, StepCosts
from lorakit.models.traffic import WeightTraffic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]
ANSWER = tiny.SCORED | {"prompt_logprobs": False}


@pytest.fixture(scope="module", params=tiny_experts.CONFIGS)
def family(request, base_of, tmp_path_factory):
    """A model, and adapters on its attention and on its experts."""
    model = base_of(request.param)
    folder = tmp_path_factory.mktemp("adapters")
    return model, {
        "attention": tiny.make_adapter(model, folder / "attention", target_modules=["q_proj", "o_proj"], use_dora=True),
        "experts": tiny.make_adapter(model, folder / "experts", 2, target_modules=[], target_parameters=PARAMETERS),
    }


def requests_for(adapters):
    """At lengths under, at and far over the window."""
    document = tiny.tokens(90)
    return [Request(document[:length], adapter=name) for name in (None, *adapters) for length in (11, 24, 90)]


def test_it_equals_peft_beside_other_adapters_and_on_a_hit(make_engine, family):
    model, adapters = family
    oracles = {name: tiny.oracle(model, adapters.get(name)) for name in (None, *adapters)}
    requests = requests_for(adapters)
    for backend in ("cpu", "reference"):
        engine = make_engine(model, backend=backend, adapters=adapters, max_batch_tokens=37)
        completions = engine.generate(requests, **tiny.SCORED)
        assert max(tiny.distance(done, oracles[done.adapter]) for done in completions) < 1e-3
        for request, done in zip(requests[2::3], completions[2::3], strict=True):
            assert done.adapter is None or tiny.distance(done, oracles[None]) > 0.02
            again = engine.generate(request, **ANSWER)
            assert again.cached_tokens == 80
            assert again.logprobs == pytest.approx(done.logprobs, abs=1e-4)


def test_in_12_bits_an_answer_has_the_same_bits_alone_batched_and_with_drafts(compiled, make_engine, family):
    model, adapters = family
    requests = requests_for(adapters)[1::2]
    options = {"adapters": adapters, "dtype": "bfloat16", "prefix_caching": False}
    cold = make_engine(model, **options, threads=1)
    alone = [tiny.essence(cold.generate(request, **tiny.SCORED)) for request in requests]
    busy = make_engine(model, **options, max_batch_tokens=37, speculative=model, speculative_tokens=3)
    together = busy.generate(requests, **tiny.SCORED)
    assert all(done.drafted for done in together)
    assert [tiny.essence(done) for done in together] == alone
    # Without scores of the prompt, no row of its first chunks reaches the last block's experts.
    assert busy.generate(requests[2], **ANSWER).logprobs == together[2].logprobs


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "granitemoe"])
def test_files_may_have_the_names_that_transformers_uses_inside(make_engine, base_of, tmp_path, model_type):
    published = base_of(model_type)
    inner = shutil.copytree(published, tmp_path / "model")
    tensors = tiny.oracle(published).state_dict()
    assert any(key.endswith("experts.gate_up_proj") for key in tensors)
    tiny.edit_tensors(inner / "model.safetensors", lambda _: tensors)
    got, expected = (make_engine(model).generate(tiny.tokens(20), **tiny.SCORED) for model in (inner, published))
    assert tiny.essence(got) == tiny.essence(expected)


def test_gemmas_router_may_be_saved_with_its_two_vectors(make_engine, base_of, tmp_path, backend):
    model = base_of("gemma4_text")
    config = {"target_modules": ["q_proj"], "target_parameters": PARAMETERS, "modules_to_save": ["router"]}
    adapter = tiny.make_adapter(model, tmp_path / "adapter", **config)
    engine = make_engine(model, backend=backend, adapters={"router": adapter})
    tiny.assert_equals_peft(engine.generate(tiny.tokens(40), adapter="router", **tiny.SCORED), model, adapter)

    silenced = shutil.copytree(model, tmp_path / "model")
    zeros = {"model.layers.1.router.per_expert_scale": torch.zeros(5)}
    tiny.edit_tensors(silenced / "model.safetensors", lambda tensors: tensors | zeros)
    with pytest.raises(LorakitError, match="per_expert_scale for expert 0, where the base has 0"):
        make_engine(silenced, backend=backend, adapters={"router": adapter})


def test_a_router_is_never_rounded(compiled, make_engine, base_of, tmp_path):
    model = shutil.copytree(base_of("mixtral"), tmp_path / "model")
    stored = tiny.oracle(model).model.layers[0].mlp
    targets = make_engine(model, quantize="int8")._core.model.modules.targets
    (model / "model.safetensors").unlink()  # so that the weights are read back from their packed form
    dtype = torch.bfloat16
    router, down = (targets[f"model.layers.0.mlp.{name}"] for name in ("gate", "experts.0.down_proj"))
    assert torch.equal(router.weight(0, router.rows).to(dtype), stored.gate.weight.to(dtype))
    assert not torch.equal(down.weight(0, down.rows).to(dtype), stored.experts.down_proj[0].to(dtype))


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "gives each token 5 of its 4 experts"),
        ("mixtral", {"num_experts_per_tok": 0}, "gives each token 0 of its 4 experts"),
        ("gemma4_text", {"top_k_experts": None}, "gives each token None of its 5 experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be a whole number from 1"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling must be a number from 1e-06"),
        ("mixtral", {"per_layer_config": {0: {"num_experts_per_tok": 1}}}, "num_experts_per_tok varies"),
        ("mixtral", {"num_local_experts": 5}, r"gate.weight of shape \[4, 72\]"),
        ("granitemoe", {"intermediate_size": 32}, r"input_linear.weight of shape \[7, 72, 72\]"),
        ("gpt_oss", {"swiglu_limit": 0.0}, "swiglu_limit must be a number from 1e-06"),
    ],
)
def test_a_config_that_does_not_fit_its_experts_is_refused(base_of, tmp_path, model_type, changes, message):
    model = shutil.copytree(base_of(model_type), tmp_path / "model")
    tiny.edit_json(model / "config.json", **changes)
    with pytest.raises(LorakitError, match=message):
        Engine(model, backend="cpu")


def test_speculation_knows_that_more_rows_read_more_experts(make_engine, base_of):
    engine = make_engine(base_of("granitemoe"))
    traffic = traffic_of(engine._core.model)
    expert = 3 * 72 * 36 * 4
    assert traffic.step_bytes(1) == pytest.approx(engine.stats()["weight_bytes"] - 2 * (7 - 3) * expert)
    assert traffic.step_bytes(100) == pytest.approx(engine.stats()["weight_bytes"])

    sparse = WeightTraffic(100, 95, 1 / 16)
    doubtful, sure = ({"request": DraftEstimate(acceptance, 8)} for acceptance in (0.4, 0.97))
    assert StepCosts(0.0).best_lengths(1, 8, doubtful)
    assert not StepCosts(0.0, sparse.growth).best_lengths(1, 8, doubtful)
    assert StepCosts(0.0, sparse.growth).best_lengths(1, 8, sure)
