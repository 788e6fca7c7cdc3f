"""The step loop, and what leads into and out of it."""
