"""What the routes need from whatever runs the model, and an engine in this process that gives it."""
