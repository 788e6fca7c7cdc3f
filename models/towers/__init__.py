"""Vision towers: patches in, token embeddings out. One file for each family."""
