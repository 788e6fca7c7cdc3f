"""An LLM inference engine in JAX."""
