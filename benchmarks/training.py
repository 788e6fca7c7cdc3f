"""Times the forward and backward pass of `token_logprobs`, plain and exact, and gives its memory.

python benchmarks/training.py [--shape 1.5b] [--rows 1] [--length 4096] [--chunk-size 1024]

Weights and gradients are float32, and the arithmetic is bfloat16. There is no optimizer. The
workspace is what the compiled program needs besides the weights and their gradients.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from shapes import SHAPES, Costs, model_config, realistic_weights, seconds_per_call

from jaxserve.training import token_logprobs

GIB = 2**30
NO_TUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}  # as in the engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="1.5b")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--chunk-size", type=int, default=1024)
    args = parser.parse_args()

    config = model_config(args.shape)
    weights = realistic_weights(config, jnp.float32)
    tokens = np.random.default_rng(0).integers(0, config.vocab_size, (args.rows, args.length))
    # The backward pass has twice the products of the forward pass. Recomputing is not counted.
    floor = 3 * args.rows * Costs(args.shape).prefill(args.length, scored=True)
    held = sum(tensor.nbytes for tensor in weights.values())
    print(f"{jax.devices()[0].device_kind}: weights and gradients take {2 * held / GIB:.2f} GiB")
    print(f"An H100's floor is {1e3 * floor:.1f} ms")

    def loss(exact: bool, weights: dict[str, jax.Array]) -> jax.Array:
        options = dict(dtype=jnp.bfloat16, chunk_size=args.chunk_size, batch_invariant=exact)
        return token_logprobs(config, weights, tokens, **options).mean()

    for exact in (False, True):
        lowered = jax.jit(jax.value_and_grad(functools.partial(loss, exact))).lower(weights)
        step = lowered.compile(NO_TUNING)
        workspace = step.memory_analysis().temp_size_in_bytes
        seconds = seconds_per_call(functools.partial(step, weights), calls=1, rounds=5)
        print(
            f"batch_invariant={exact!s:5}  {1e3 * seconds:7.1f} ms  "
            f"{tokens.size / seconds:8,.0f} tokens/s  workspace {workspace / GIB:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
