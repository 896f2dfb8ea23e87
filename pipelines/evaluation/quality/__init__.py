"""Measures the quality of data, for `init`, training and retraining alike."""
