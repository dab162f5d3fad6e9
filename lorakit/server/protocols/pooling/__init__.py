"""The routes that classify and embed, in vLLM's and OpenAI's shapes."""
