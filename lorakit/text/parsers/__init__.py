"""How each model writes calls of tools, and how they are read from an answer."""
