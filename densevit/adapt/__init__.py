"""Fits a config to a backbone or to data, and checks that config and data agree."""
