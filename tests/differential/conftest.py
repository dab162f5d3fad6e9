import pytest
from differential.bases import Base


@pytest.fixture(scope="module")
def bases(tmp_path_factory, compiled):
    """Gives the `Base` of a family."""
    made = {}

    def base_of(family):
        if family.name not in made:
            made[family.name] = Base(family, tmp_path_factory.mktemp("differential"))
        return made[family.name]

    yield base_of
    for base in made.values():
        base.close()
