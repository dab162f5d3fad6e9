"""Reads an adapter from a model that is still in memory."""
