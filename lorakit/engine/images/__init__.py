"""The images of requests: their place in a prompt, and when they are encoded, kept and freed."""
