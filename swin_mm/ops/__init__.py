"""Operators in plain torch, numba and Triton. Nothing here imports OpenMMLab."""
