"""The stages, as libraries."""
