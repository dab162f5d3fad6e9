"""A file for each model's syntax of calls: how to recognise it, its grammar, and how to read it from an answer."""
