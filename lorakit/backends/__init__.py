"""The backends: the few operations that a decoder is made of."""
