"""Reads a dataset's shards as batches."""
