"""What a model or an adapter is for, and what it needs for that beside its layers: a head, or a way to pool."""
