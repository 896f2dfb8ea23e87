"""Initialises and updates the towers and the tables."""
