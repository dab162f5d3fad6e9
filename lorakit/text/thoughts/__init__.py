"""The thought that a model writes before its answer: how it is marked, read, and handed back."""
