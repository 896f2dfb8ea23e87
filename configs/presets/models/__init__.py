"""The options that each model takes, with its defaults."""
