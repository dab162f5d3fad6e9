"""Writes an adapter for other programs: merged into its base, or as GGUF."""
