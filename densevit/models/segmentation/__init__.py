"""Semantic segmentation for mmseg."""
