"""A file for each syntax of calls: how to recognise it, its grammar, and how to read it."""
