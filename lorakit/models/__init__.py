"""From a transformers checkpoint to a decoder on a backend."""
