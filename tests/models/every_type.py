"""Every causal `model_type` of the installed transformers, as a tiny random model. Run by `make test-model-types`."""

import warnings

import model_type_checks
import pytest
import tiny
import tiny_types

from lorakit import LorakitWarning
from lorakit.base.errors import ModelError
from lorakit.base.options import EngineOptions
from lorakit.cli.models.records import describe_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def outcomes():
    return {"built": set(), "ran": set()}


@pytest.mark.parametrize("model_type", tiny_types.MODEL_TYPES)
def test_it_equals_peft_or_is_refused_with_a_cause(make_engine, tmp_path, outcomes, model_type):
    try:
        model = tiny_types.make_model(tmp_path / "model", model_type)
        tiny.oracle_logprobs(tiny_types.load_model(model), tiny.tokens(30))
    except Exception as error:
        pytest.skip(f"{model_type} does not build: {' '.join(str(error).split())[:200]}")
    outcomes["built"].add(model_type)
    outline = describe_model(str(model), EngineOptions.parse({"device": "cpu"}))
    if outline["path"] == "refused":
        with pytest.raises(ModelError) as refusal:
            make_engine(model)
        assert str(refusal.value) == outline["reason"]
        pytest.skip(f"{model_type} is refused:{outline['reason'].removeprefix(str(model))}")
    engine, said = _open(make_engine, model)
    assert outline["path"] == ("slow" if said else "fast")

    model_type_checks.assert_equals_peft(engine, model_type_checks.load_adapters(engine, model, tmp_path))
    # Published files are in 16 bits, where rounding must not let a wrong way to run the model pass.
    assert _losses(_open(make_engine, model, dtype="bfloat16")[1]) >= _losses(said)
    outcomes["ran"].add(model_type)


def test_nine_in_ten_build_and_nine_in_ten_of_those_run(outcomes):
    built = len(outcomes["built"])
    ran = len(outcomes["ran"])
    print(f"\nOf {len(tiny_types.MODEL_TYPES)} types, {built} build and {ran} equal PEFT.")
    assert built >= 0.9 * len(tiny_types.MODEL_TYPES)
    assert ran >= 0.9 * built


def _open(make_engine, model, **options):
    """The engine, and its warnings, which tell how it runs the model."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", LorakitWarning)
        engine = make_engine(model, max_batch_tokens=model_type_checks.CHUNK, speculative="ngram", **options)
    return engine, [str(each.message) for each in said if each.category is LorakitWarning]


def _losses(said):
    """0 on the fast path, and more for each safer way."""
    signs = ("own layers", "one by one", "in one step", "the whole text")
    return max((rank for rank, sign in enumerate(signs, 1) if sign in " ".join(said)), default=0)
