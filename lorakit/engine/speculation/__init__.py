"""Speculative decoding: a drafter guesses tokens, and the speculator decides how many to check."""
