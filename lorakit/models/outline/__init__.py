"""What can be said of a model from its config alone, before any weights are fetched."""
