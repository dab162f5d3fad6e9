"""Checks, between two steps, that every block, slot and adapter is accounted for."""

from collections import Counter

from lorakit.base.batch import NO_BLOCK, blocks_for


def check_caches(engine):
    stepper = engine._core.driver.stepper
    scheduler = stepper.scheduler
    _check_cache(scheduler.cache_manager, scheduler.running)
    assert all(len(sequence.blocks) <= blocks_for(len(sequence.tokens)) for sequence in scheduler.running)
    for sequence in scheduler.waiting:
        assert (sequence.blocks, sequence.window_blocks, sequence.own_cache.contents) == ([], [], None)

    drafter = stepper.speculator.drafter if stepper.speculator else None
    if hasattr(drafter, "cache_manager"):
        assert set(drafter._shadows) <= set(stepper.sequences())
        _check_cache(drafter.cache_manager, [shadow.sequence for shadow in drafter._shadows.values()])


def check_adapters(engine):
    """An old version stays for just as long as a request has it."""
    stepper, registry = engine._core.driver.stepper, engine._core.registry
    leased = {weights for sequence in stepper.sequences() if sequence.lease for weights, _ in sequence.lease.terms}
    assert set(registry.resident()) == leased | {registry.resolve(name).weights for name in engine.adapters}


def _check_cache(manager, sequences):
    _check_pool(manager._pool, [block for sequence in sequences for block in sequence.blocks])
    if manager._windows:
        held = [block for sequence in sequences for block in sequence.window_blocks if block != NO_BLOCK]
        _check_pool(manager._windows.pool, held)
    if state := manager._state:
        holdings = [state._holdings[sequence] for sequence in sequences if sequence.blocks]
        _check_pool(state.pool, [slot for holding in holdings for slot in state._held(holding)])
        # A step overwrites these, so no other request may find them.
        assert not {holding.own for holding in holdings} & set(state.pool._contents)


def _check_pool(pool, held):
    assert pool._ref_counts == Counter(held), "what is pinned is not what the requests hold"
    idle = [*pool._idle, *pool._spared]
    assert sorted([*pool._ref_counts, *idle, *pool._free]) == list(range(pool._first_untouched))
    assert pool._first_untouched <= pool.capacity
    assert pool._block_by_key == {contents.key: block for block, contents in pool._contents.items()}
    assert set(idle) <= set(pool._contents)
    assert not set(pool._free) & set(pool._contents)
