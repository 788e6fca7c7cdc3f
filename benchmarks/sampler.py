"""Times each stage of the sampler against the time that its passes over the logits must take.

python benchmarks/sampler.py [--rows 256] [--vocab 152064]
"""

from __future__ import annotations

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from shapes import floor_seconds, seconds_per_call

from jaxserve.ops.sampling import draw as sampling
from jaxserve.ops.sampling.logits import Logits, top_k
from jaxserve.ops.sampling.logprobs import beam_candidates, logprob_table


def shortlist(logits: Logits, *filters: jax.Array) -> jax.Array:
    return sampling.shortlist_reach(top_k(logits, sampling.SHORTLIST)[0], *filters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--vocab", type=int, default=152064)
    args = parser.parse_args()

    values = jax.jit(lambda: 3 * jax.random.normal(jax.random.key(0), (args.rows, args.vocab)))()
    logits, rows = jax.jit(Logits.of)(values), jnp.arange(args.rows)
    full = partial(jnp.full, args.rows)
    reach, warm, k, p = full(jnp.inf), full(1.0), full(50), full(0.9)
    keys = jnp.zeros((args.rows, 2), jnp.uint32)
    # Each with the passes that it cannot do without. The shortlist reads 64 blocks of a row.
    stages = {
        "top-k 50, top-p 0.9": (shortlist, (warm, k, p), 8192 / args.vocab),
        "top-p 0.9 alone": (sampling.search_reach, (reach, warm, p), 1),
        "draw": (sampling.draw, (reach, warm, full(False), keys, rows), 1),
        "logprob and rank": (partial(logprob_table, top=0), (rows,), 1),
        "with the top 20": (partial(logprob_table, top=20), (rows,), 1),
        "beam candidates": (lambda logits: beam_candidates(logits, *top_k(logits, 128)), (), 1),
        "a full sort, to compare": (lambda logits: jnp.sort(logits.flat)[:, -1], (), 1),
    }
    print(f"{args.rows} rows of {args.vocab} on {jax.devices()[0].device_kind}")
    for name, (function, arguments, passes) in stages.items():
        seconds = seconds_per_call(partial(jax.jit(function), logits, *arguments))
        floor = floor_seconds(passes * values.nbytes)
        print(f"{name:<24} {seconds * 1e3:7.3f} ms   floor {floor * 1e3:6.3f} ms")


if __name__ == "__main__":
    main()
