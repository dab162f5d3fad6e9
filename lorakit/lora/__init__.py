"""Finding, reading and checking adapters, and the registry of their names and versions."""
