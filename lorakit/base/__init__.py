"""Plain data, settings, errors and checks, which every other package may import."""
