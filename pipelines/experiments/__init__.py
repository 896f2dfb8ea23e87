"""Hyperparameter sweeps: training every point of a grid, and ranking the results."""
