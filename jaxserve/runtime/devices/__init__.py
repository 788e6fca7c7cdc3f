"""The mesh, the CUDA driver and `jax.distributed`."""
