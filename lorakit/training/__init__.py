"""Connects an engine to the trainers of TRL and transformers."""
