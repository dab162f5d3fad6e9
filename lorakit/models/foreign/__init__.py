"""Runs a model that has no family on transformers' own layers.

The batch goes in as one long row of tokens. Attention is swapped for the reference backend's paged
one, and hooks apply each row's adapter. So batching, caching and every kind of adapter work as they
do elsewhere.
"""
