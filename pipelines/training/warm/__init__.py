"""A warm start: takes the weights that an earlier model exported, and its optimisers' state."""
