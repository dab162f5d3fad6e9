"""Which tokens an answer may go on with, under a JSON schema or tools."""
