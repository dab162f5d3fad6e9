"""`lorakit adapters`: what is there, what is in one, whether it matches PEFT, and rewriting it."""
