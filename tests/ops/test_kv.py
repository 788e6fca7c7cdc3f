import jax
import numpy as np

from jaxserve.ops.attention import kv


def random_pages(count=4):
    return np.random.default_rng(0).standard_normal(kv.pages_shape(count, 3, 16, 8), np.float32)


def test_write_fills_its_cache_indices_and_drops_the_padding():
    pages = random_pages()
    indices = np.array([63, 0, 17, 64, 64, 2**30, 2**31 - 1], np.int32)
    keys, values = np.random.default_rng(1).standard_normal((2, len(indices), 3, 8), np.float32)
    expected = pages.copy()
    for token, index in enumerate(indices[:3]):
        expected[index // 16, :, 0, index % 16] = keys[token]
        expected[index // 16, :, 1, index % 16] = values[token]
    np.testing.assert_array_equal(jax.jit(kv.write)(pages, keys, values, indices), expected)


def test_copy_reads_before_it_writes_and_drops_the_padding():
    pages = random_pages()
    copied = jax.jit(kv.copy)(pages, np.array([0, 1, 0, 0]), np.array([1, 2, 4, 4]))
    np.testing.assert_array_equal(copied, pages[[0, 0, 1, 3]])


def test_donated_pages_are_updated_in_place():
    def step(pages, keys, indices):
        return kv.write(kv.copy(pages, indices, indices + 5), keys, keys, indices)

    pages, keys = random_pages(512), np.ones((2, 3, 8), np.float32)
    compiled = jax.jit(step, donate_argnums=0).lower(pages, keys, np.arange(2)).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == pages.nbytes
    assert memory.temp_size_in_bytes < pages.nbytes / 10
