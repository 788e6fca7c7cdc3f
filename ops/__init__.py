"""A layer's operations and the sampler, as pure array functions. `backend` chooses the kernels."""
