"""Reads calls of tools out of an answer. `syntaxes/` has a file for each way to write them."""
