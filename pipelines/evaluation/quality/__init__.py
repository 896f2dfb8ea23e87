"""Measures and checks the quality of data, for `init`, training, scoring and retraining."""
