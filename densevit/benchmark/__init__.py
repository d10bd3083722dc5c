"""Timing, memory and operation counts."""
