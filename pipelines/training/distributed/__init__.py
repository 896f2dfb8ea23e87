"""Starts the ranks, and spreads tables and metrics over them."""
