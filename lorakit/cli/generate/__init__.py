"""`lorakit generate`: answers one prompt, or a file of requests."""
