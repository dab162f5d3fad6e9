from functools import cache

import pytest
import tiny_vision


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
