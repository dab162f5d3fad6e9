"""What a request can ask for other than an answer: a class, or an embedding."""
