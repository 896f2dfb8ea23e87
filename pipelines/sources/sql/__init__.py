"""Analyses and rewrites the text of `data.sql`. Nothing here needs Spark."""
