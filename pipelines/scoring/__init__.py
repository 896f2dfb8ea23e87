"""Scores raw rows with a trained bundle: from files, from Python, with Spark or over HTTP."""
