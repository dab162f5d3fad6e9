"""The cache manager by itself, with no model behind it."""

import subprocess
import sys

from cache_simulation import make_sequence

from lorakit.base.hooks import Hooks
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.cache.records import CachePlan
from lorakit.engine.loop.reporter import Reporter


def make_manager(kv_cache_tokens=128, prefix_caching=True):
    return CacheManager(CachePlan(kv_cache_tokens // 16), prefix_caching, Reporter(Hooks()))


def admit(manager, sequence):
    return manager.reserve(sequence, len(sequence.tokens), manager.match(sequence))


def test_a_prefix_is_found_once_it_is_committed_and_never_covers_the_last_token():
    manager, first = make_manager(), make_sequence(range(48))
    assert admit(manager, first)
    early = manager.match(make_sequence(range(48)))
    assert (early.cached_tokens, early.missed_key) == (0, manager.next_key(first))

    manager.commit(first, 48)
    second = make_sequence(range(48))
    full = manager.match(second)
    assert (full.cached_tokens, full.reusable_tokens, full.missed_key) == (32, 32, None)
    assert admit(manager, second)
    assert (second.computed, second.blocks[:2]) == (32, first.blocks[:2])
    assert manager.usage().blocks.in_use == 4


def test_a_reservation_that_does_not_fit_changes_nothing():
    manager, cached = make_manager(kv_cache_tokens=64), make_sequence(range(40))
    assert admit(manager, cached)
    manager.commit(cached, 40)
    manager.release(cached)
    before, too_long = manager.usage(), make_sequence(range(65))
    assert not admit(manager, too_long)
    assert (manager.usage(), too_long.blocks, too_long.computed) == (before, [], 0)
    assert manager.match(too_long).cached_tokens == 32


def test_committing_frees_the_room_of_rejected_drafts_and_publishes_none_of_it():
    manager, sequence = make_manager(), make_sequence(range(30))
    assert admit(manager, sequence)
    assert manager.reserve(sequence, 30 + 20)
    assert manager.usage().blocks.in_use == 4
    manager.commit(sequence, 30)
    assert manager.usage().blocks.in_use == 2
    assert manager.match(make_sequence(range(60))).cached_tokens == 16


def test_without_prefix_caching_nothing_outlives_its_sequence():
    manager, sequence = make_manager(prefix_caching=False), make_sequence(range(40))
    assert admit(manager, sequence)
    manager.commit(sequence, 40)
    manager.release(sequence)
    assert manager.usage().blocks.held == 0
    assert manager.match(make_sequence(range(40))).cached_tokens == 0


def test_bookkeeping_imports_no_tensor_library():
    # The scheduler brings the sequence, the cache manager and the image encoder with it.
    script = "import sys, lorakit.engine.scheduler; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert {"lorakit.engine.cache.manager", "lorakit.engine.images.encoder"} <= imported
    assert not imported & {"torch", "transformers", "numpy"}
