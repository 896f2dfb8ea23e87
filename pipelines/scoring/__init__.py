"""Bundles, and scoring raw rows with them."""
