"""Analyses of trained models (Park and Kim, arXiv 2202.06709), one to a file, and their report.

Each works on a copy of the model in eval mode, so the caller's stays as it is whatever happens.
"""
