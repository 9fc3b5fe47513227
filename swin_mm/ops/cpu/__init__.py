"""numba kernels, matmuls and threads. `dispatch` says where they run."""
