"""Triton kernels, compiled code and CUDA graphs run by default only where they have proved themselves.

Each is compared with its definition, and timed, in a child process on the user's card.
"""
