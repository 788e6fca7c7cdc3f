import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_compiles():
    """Every size and every process compiles its own programs, and then barely runs them."""
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        yield
    jax.config.update("jax_disable_most_optimizations", False)
