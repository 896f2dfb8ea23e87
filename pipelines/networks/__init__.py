"""Builds a model's network for a dataset, and feeds it on one machine without TorchRec."""
