"""Copies a run to MLflow."""
