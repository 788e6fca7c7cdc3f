"""Where a model's weights lie, and the files that they come from."""
