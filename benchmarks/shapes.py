"""What the benchmarks share: model shapes with random weights, the card's ceilings, a timer."""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxserve import LLM

# Measured on an H100 80GB HBM3: a large read, and a large bfloat16 matrix product.
BYTES_PER_S = 3.05e12
FLOPS = 800e12

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "7b": dict(zip(_FIELDS, (3584, 18944, 28, 28, 4, 152064, False), strict=True)),  # Qwen2.5-7B
    "1.5b": dict(zip(_FIELDS, (1536, 8960, 28, 12, 2, 151936, True), strict=True)),  # Qwen2.5-1.5B
    "32b": dict(zip(_FIELDS, (5120, 27648, 64, 40, 8, 152064, False), strict=True)),  # Qwen2.5-32B
    "tiny": dict(zip(_FIELDS, (64, 128, 2, 4, 2, 1000, True), strict=True)),  # for a dry run
}


@contextlib.contextmanager
def _folder(shape: str) -> Iterator[str]:
    config = {"architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e6, **SHAPES[shape]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def random_llm(shape: str, **options: Any) -> LLM:
    """An engine of that shape, with random weights and no tokenizer."""
    with _folder(shape) as folder:
        return LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)


def model_config(shape: str) -> Any:
    from jaxserve.models.weights.checkpoint import Checkpoint

    with _folder(shape) as folder:
        return Checkpoint.open(folder).config


def realistic_weights(config: Any, dtype: Any) -> dict[str, Any]:
    """Random tensors on the device, with which every layer changes the result."""
    import jax

    from jaxserve.models.weights.blueprint import build

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def draw(seed: int, shape: tuple[int, ...], is_norm: bool) -> jax.Array:
        noise = jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
        return (1 + 0.2 * noise if is_norm else 0.02 * noise).astype(dtype)

    parts = enumerate(build(config, dtype).parts.items())
    return {name: draw(seed, part.shape, "norm" in name) for seed, (name, (_, part)) in parts}


def floor_seconds(moved: float, operations: float = 0) -> float:
    return max(moved / BYTES_PER_S, operations / FLOPS)


class Costs:
    """Bytes and operations of a bfloat16 model."""

    def __init__(self, shape: str) -> None:
        width, inner, layers, heads, kv_heads, vocab, _ = SHAPES[shape].values()
        keys = width // heads * kv_heads
        self.body = layers * width * (2 * width + 2 * keys + 3 * inner)  # parameters
        self.head = width * vocab
        self.kv_bytes = layers * 2 * keys * 2  # for one token
        self.pair_operations = layers * 4 * width  # for one query and one key

    def decode(self, rows: int, distinct_keys: float) -> float:
        """The floor of a step whose sequences hold `distinct_keys` tokens between them."""
        weights = self.body + self.head
        return floor_seconds(2 * weights, 2 * weights * rows) + floor_seconds(
            distinct_keys * self.kv_bytes
        )

    def prefill(self, tokens: int, scored: bool = False) -> float:
        """The floor of one prompt, in steps large enough to be bound by arithmetic."""
        weights = self.body + scored * self.head
        return floor_seconds(0, 2 * weights * tokens + self.pair_operations * tokens**2 / 2)


def seconds_per_call(call: Callable[[], Any], calls: int = 20, rounds: int = 3) -> float:
    """The median over rounds of calls queued back to back, after one to warm up."""
    import jax

    jax.block_until_ready(call())
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)
