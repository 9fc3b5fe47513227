"""Operators in plain torch: the reference for the kernels in `cpu` and `triton`."""
