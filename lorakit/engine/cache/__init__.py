"""The KV cache: which blocks each sequence holds, and which prefixes can be found again."""
