"""Runs the examples on an engine, and gives each adapter's figures for each row."""
