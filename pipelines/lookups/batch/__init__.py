"""Spark's passes for joins and aggregates: storing timelines, and asking them for each row."""
