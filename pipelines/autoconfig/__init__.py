"""Infers a config from a sample of raw rows, for `xdeepfm init`."""
