"""HTTP routes and wire formats over an `EngineCore`."""
