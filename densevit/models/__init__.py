"""Backbones, necks, and the models of each task."""

from densevit.checkpoints import scheme  # noqa: F401
