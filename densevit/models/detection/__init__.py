"""Faster parts for mmdet's detectors, with equal results."""
