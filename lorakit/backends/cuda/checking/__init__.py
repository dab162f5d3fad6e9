"""The check that the CUDA backend makes of itself at every start."""
