"""The backends in plain torch."""
