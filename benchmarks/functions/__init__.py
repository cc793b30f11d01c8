"""Scores ulpwatch on fused kernels and backward passes whose reference is a PyTorch function."""

import os

# NumPy and Triton read these as they load. On tensors this small, BLAS's other threads only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TRITON_INTERPRET", "1")
