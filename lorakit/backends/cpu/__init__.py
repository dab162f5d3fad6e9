"""The backend for CPUs, on the compiled core in `csrc/`."""
