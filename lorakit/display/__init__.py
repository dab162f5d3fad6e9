"""Draws plain records for notebooks and terminals: each as static HTML, and for rich."""
