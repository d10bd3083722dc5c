"""Proposes a source for a folder, and works out what its labels mean, for `densevit init`."""
