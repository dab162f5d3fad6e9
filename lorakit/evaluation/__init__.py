"""Scores adapters on a dataset, and ranks them."""
