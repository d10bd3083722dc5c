"""Triton kernels, each behind the operation of the same name."""
