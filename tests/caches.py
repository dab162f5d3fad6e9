"""Caches and spans for tests of single operations, in which a layer with a window has the blocks of one without."""

from dataclasses import replace

from lorakit.backends.protocol import CacheLayout, CacheSizes


def allocate(backend, shape, blocks):
    return backend.allocate_cache(CacheLayout(shape, shape), CacheSizes(blocks, blocks))


def in_both_groups(spans):
    return tuple(replace(span, window_blocks=span.window_blocks or span.blocks) for span in spans)
