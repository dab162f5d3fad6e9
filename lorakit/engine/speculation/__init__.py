"""Speculative decoding: who guesses, how far, and the books of what was accepted."""
