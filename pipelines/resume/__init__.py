"""Matches a config to the dataset and checkpoints that earlier jobs stored, so work can resume."""
