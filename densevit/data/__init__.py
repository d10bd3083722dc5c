"""Data sets, their checks, downloads and generated scenes."""
