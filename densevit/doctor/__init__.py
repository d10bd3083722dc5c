"""Examines the environment. It has to work in a broken one, so it imports only the standard library."""
