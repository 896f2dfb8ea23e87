"""The Compressed Interaction Network: its definition, and fast ways to evaluate it."""
