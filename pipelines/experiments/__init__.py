"""Training every point of a grid, and ranking the points."""
