"""FP8: the number format, and the Hopper kernels that work in it."""
