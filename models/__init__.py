"""Model definitions in flax nnx, and the loading of their weights."""
