from functools import cache

import pytest
import tiny
import tiny_experts

from lorakit import Engine

_CONFIGS = tiny_experts.CONFIGS | {
    # As in the real ones, a matrix is square, so its shape does not tell inputs from outputs.
    "gpt_oss": tiny_experts.CONFIGS["gpt_oss"] | {"intermediate_size": 72},
    "granitemoe": tiny_experts.CONFIGS["granitemoe"] | {"intermediate_size": 36},
}


@pytest.fixture(scope="package")
def base_of(tmp_path_factory):
    @cache
    def make(model_type):
        return tiny.make_model(tmp_path_factory.mktemp(model_type), model_type, **_CONFIGS[model_type])

    return make


@pytest.fixture(scope="package")
def engine_of(base_of):
    engines = {}

    def open_engine(model_type):
        if model_type not in engines:
            engines[model_type] = Engine(base_of(model_type))
        return engines[model_type]

    yield open_engine
    for engine in engines.values():
        engine.close()
