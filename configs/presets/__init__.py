"""Ready configurations for data sets."""
