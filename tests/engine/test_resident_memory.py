import psutil
import tiny

from lorakit.base.batch import BLOCK_TOKENS

POOL_TOKENS = 2**20


def test_blocks_never_used_cost_no_resident_memory(make_engine, backend):
    def use(engine):
        engine.generate([tiny.tokens(100, seed) for seed in range(4)], adapter="plain", max_tokens=20)
        return engine.stats()

    use(make_engine(backend=backend, kv_cache_tokens=1024))  # so that imports and thread stacks are paid for
    before = psutil.Process().memory_info().rss
    stats = use(make_engine(backend=backend, kv_cache_tokens=POOL_TOKENS))
    growth = psutil.Process().memory_info().rss - before

    pool_bytes = stats["kv_bytes"] / stats["kv_blocks_cached"] * POOL_TOKENS / BLOCK_TOKENS
    assert pool_bytes > 256 * 2**20
    assert growth < pool_bytes / 10
