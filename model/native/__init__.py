"""Kernels in C, for CPUs. Each has a PyTorch form that serves where there is no compiler."""
