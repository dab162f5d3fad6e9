"""Rewrites what other trainers save as PEFT would have saved it."""
