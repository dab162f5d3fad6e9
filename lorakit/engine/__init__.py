"""Scheduling, running and sampling, and the `Engine` over them."""
