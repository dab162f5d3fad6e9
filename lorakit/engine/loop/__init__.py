"""The steps of an engine: which thread runs them, what each does, and how its results go out."""
