"""Sharded training and evaluation."""
