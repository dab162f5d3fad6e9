"""Answers with a shape: JSON that fits a schema, and calls of tools."""
