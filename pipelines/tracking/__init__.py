"""Logs runs and models to an MLflow server."""
