"""Thousands of cases, of every family. Run it with `make test-differential`."""

import os
import traceback
from collections import Counter
from contextlib import closing

import pytest
from differential.bases import Base
from differential.cases import draw, seeds_of
from differential.families import FAMILIES
from differential.playing import WARNINGS, check_seed, expected_of

pytestmark = [*WARNINGS, pytest.mark.usefixtures("compiled"), pytest.mark.timeout(0)]

SEED = os.environ.get("DIFFERENTIAL_SEED")
CASES_EACH = -(-int(os.environ.get("DIFFERENTIAL_CASES") or 3000) // len(FAMILIES))
ENOUGH_TO_SEE_ALL = 25


@pytest.mark.parametrize("family", [draw(int(SEED)).family] if SEED else FAMILIES, ids=lambda family: family.name)
def test_every_answer_is_that_of_the_request_alone(family, tmp_path):
    seeds = [int(SEED)] if SEED else seeds_of(family, CASES_EACH)
    seen, failures = Counter(), {}
    with closing(Base(family, tmp_path)) as base:
        for seed in seeds:
            try:
                seen += check_seed(seed, base)
            except Exception:  # the other seeds still run, since what the failures share points to the cause
                failures[seed] = traceback.format_exc()
    print(f"{len(seeds)} cases:", ", ".join(f"{name} {count}" for name, count in sorted(seen.items())))
    if failures:
        pytest.fail(f"The seeds {list(failures)} fail. The first:\n{failures[min(failures)]}", pytrace=False)
    if len(seeds) >= ENOUGH_TO_SEE_ALL:
        assert expected_of(family) - set(seen) == set()
