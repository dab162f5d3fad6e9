"""Runs a model that has no family on transformers' own layers.

Hooks apply each row's adapter (`hooks.py`). How the model remembers earlier tokens is found by
trying it on a short prompt (`probe.py`):

- If its attention is ordinary, the batch goes in as one long row of tokens, and attention is
  swapped for the reference backend's paged one (`paged.py`). Batching and caching work as elsewhere.
- Otherwise each sequence runs alone, on the cache that transformers makes for it (`own_cache.py`).
"""
