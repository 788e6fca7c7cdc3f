"""Host policy: pages, requests and scheduling. Nothing here imports JAX."""
