import asyncio

import pytest

from lorakit.base.errors import GenerationError
from lorakit.replicas.bundles import in_bundles


def collect(pause, failure=None):
    bundles = []

    async def pieces():
        for number in range(5):
            yield number
            for _ in range(10):
                await asyncio.sleep(0)
        if failure:
            raise failure

    async def read():
        try:
            async for bundle in in_bundles(pieces(), pause):
                bundles.append(bundle)
        except GenerationError as error:
            bundles.append(error)

    asyncio.run(read())
    return bundles


@pytest.mark.parametrize(("pause", "bundles"), [(0, [[0], [1], [2], [3], [4]]), (3600, [[0], [1, 2, 3, 4]])])
def test_a_pause_holds_back_neither_the_first_piece_nor_the_end(pause, bundles):
    assert collect(pause) == bundles


def test_a_failure_follows_the_pieces_before_it():
    failure = GenerationError("It broke.")
    assert collect(3600, failure) == [[0], [1, 2, 3, 4], failure]
