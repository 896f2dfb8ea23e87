"""A log's raw rows from any source: their partitions, queries, labels and splits."""
