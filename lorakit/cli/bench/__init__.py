"""`lorakit bench`: a load test of an engine, or of any OpenAI-compatible server."""
