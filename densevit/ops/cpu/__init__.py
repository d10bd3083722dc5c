"""Paths tuned to a CPU's libraries and cache. The public operations choose them."""
