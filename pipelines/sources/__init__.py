"""Reads a log from any source: its partitions, rejected rows, query, labels and splits."""
