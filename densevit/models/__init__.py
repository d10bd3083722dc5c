"""Backbones, necks, and the models of each task."""
