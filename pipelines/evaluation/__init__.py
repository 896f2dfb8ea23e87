"""Measures models: their metrics, comparisons and warnings, data quality, and the report."""
