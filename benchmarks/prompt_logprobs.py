"""Times prompt logprobs by chunk size against the output layer's product, with their memory.

python benchmarks/prompt_logprobs.py [--shape 7b] [--rows 8192]
"""

from __future__ import annotations

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from shapes import SHAPES, floor_seconds, seconds_per_call

from jaxserve.ops.linear.xla import product
from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.logprobs import logprob_table, scan_rows
from jaxserve.runtime.executor import GPU_COMPILER_OPTIONS


def score(top: int, chunk: int, head: jax.Array, hidden: jax.Array, tokens: jax.Array) -> jax.Array:
    def table(x: jax.Array, tokens: jax.Array) -> jax.Array:
        return logprob_table(Logits.of(product(x, head, dtype=jnp.float32)), tokens, top)

    return scan_rows(table, hidden, tokens, chunk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--rows", type=int, default=8192, help="a multiple of 1024")
    args = parser.parse_args()

    width, vocab = SHAPES[args.shape]["hidden_size"], SHAPES[args.shape]["vocab_size"]
    normal = partial(jax.random.normal, jax.random.key(0), dtype=jnp.bfloat16)
    make = jax.jit(lambda: (0.02 * normal((vocab, width)), normal((args.rows, width))))
    inputs = *make(), jnp.arange(args.rows)
    floor = floor_seconds(2 * vocab * width, 2 * args.rows * vocab * width)
    print(f"{args.rows} rows on {jax.devices()[0].device_kind}; floor {floor * 1e3:.1f} ms")
    for top, chunk in ((1, 256), (1, 1024), (20, 1024)):
        program = jax.jit(partial(score, top, chunk)).lower(*inputs).compile(GPU_COMPILER_OPTIONS)
        seconds = seconds_per_call(partial(program, *inputs), calls=3)
        memory = program.memory_analysis().temp_size_in_bytes / 2**20
        print(f"top {top:<2} in chunks of {chunk:<4} {seconds * 1e3:7.1f} ms  {memory:6.0f} MiB")


if __name__ == "__main__":
    main()
