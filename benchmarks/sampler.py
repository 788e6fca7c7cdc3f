"""Times the sampler, by what its rows ask for, against one pass over the logits.

python benchmarks/sampler.py [--rows 256] [--vocab 152064]
"""

from __future__ import annotations

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from shapes import floor_seconds, seconds_per_call

from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.pipeline import FLOAT_OPTIONS, Options, constrain, sample
from jaxserve.runtime.executor import GPU_COMPILER_OPTIONS

HISTORY = 2048
PLAIN = dict(temperature=1, top_p=1, min_p_depth=jnp.inf, repetition_penalty=1)
CASES = {
    "greedy": dict(temperature=0),
    "a plain draw": {},
    "top_k 50, top_p 0.9": dict(top_k=50, top_p=0.9),
    "top_k 100, top_p 0.9": dict(top_k=100, top_p=0.9),
    "top_p 0.9, in the shortlist": dict(top_p=0.9, temperature=0.1),
    "top_p 0.9, searched": dict(top_p=0.9),
    "logprobs=0": dict(logprobs=1),
    "logprobs=20": dict(logprobs=2),
    "repetition_penalty": dict(repetition_penalty=1.05, has_penalties=1),
    "a beam's shortlist": dict(temperature=0, is_beam=1),
}


def pipeline(values: jax.Array, options: Options, banned: jax.Array, history: jax.Array) -> tuple:
    raw = Logits.of(values)
    positions = jnp.full(len(values), HISTORY)
    biases = history[:, :1], values[:, :1]
    logits = constrain(raw, options, positions, banned, lambda: biases, lambda: history)
    return sample(raw, logits, options, positions, "raw_logprobs", 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--vocab", type=int, default=152064)
    args = parser.parse_args()

    def options(case: dict) -> Options:
        given = PLAIN | case
        dtypes = {name: "float32" if name in FLOAT_OPTIONS else "int32" for name in Options._fields}
        return Options(*(jnp.full(args.rows, given.get(name, 0), dtypes[name]) for name in dtypes))

    key = jax.random.key(0)
    values = 3 * jax.random.normal(key, (args.rows, args.vocab))
    banned = jnp.zeros((args.rows, Logits.of(values[:1]).flat.size // 32), jnp.int32)
    history = jax.random.randint(key, (args.rows, HISTORY), 0, args.vocab)
    lowered = jax.jit(pipeline).lower(values, options({}), banned, history)
    compiled = lowered.compile(GPU_COMPILER_OPTIONS)
    print(f"{args.rows} rows of {args.vocab} on {jax.devices()[0].device_kind}")
    print(f"{'one pass':<28} {floor_seconds(values.nbytes) * 1e3:7.3f} ms")
    for name, case in CASES.items():
        seconds = seconds_per_call(partial(compiled, values, options(case), banned, history))
        print(f"{name:<28} {seconds * 1e3:7.3f} ms")


if __name__ == "__main__":
    main()
