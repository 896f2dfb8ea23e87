"""Turns raw logs into vocabularies and Parquet shards."""
