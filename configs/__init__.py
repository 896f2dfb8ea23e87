"""The typed configuration, its loader and its presets."""
