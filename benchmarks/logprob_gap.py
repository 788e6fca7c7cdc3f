"""Measures how far a rollout's logprobs are from those that `token_logprobs` gives a trainer.

python benchmarks/logprob_gap.py MODEL [engine flags]
"""

import argparse
import json

import jax
import numpy as np

from jaxserve import LLM, SamplingParams
from jaxserve.cli import options
from jaxserve.training import token_logprobs

TOPICS = ["the sea", "a lost key", "prime numbers", "bread", "Rome", "sorting", "bees", "the moon"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256)
    options.add_engine_options(parser)
    args = parser.parse_args(argv)

    small = dict(max_model_len=512, max_num_seqs=64, max_num_batched_tokens=256, seed=0)
    llm = LLM(args.model, **small | options.engine_options(args))
    chats = [[{"role": "user", "content": f"Write a page about {topic}."}] for topic in TOPICS]
    params = SamplingParams(n=args.samples, max_tokens=args.tokens, logprobs=0)
    rollouts = [(o.prompt_token_ids, c) for o in llm.chat(chats, params, False) for c in o.outputs]

    width = max(len(prompt) for prompt, _ in rollouts) + args.tokens
    tokens = np.zeros((len(rollouts), width), np.int32)
    sampled = np.full(tokens.shape, np.nan)
    for row, (prompt, sample) in enumerate(rollouts):
        end = len(prompt) + len(sample.token_ids)
        tokens[row, :end] = prompt + sample.token_ids
        pairs = zip(sample.token_ids, sample.logprobs, strict=True)
        sampled[row, len(prompt) : end] = [entry[token].logprob for token, entry in pairs]

    weights = jax.device_put(llm.get_weights())
    engine_dtype = str(next(iter(weights.values())).dtype)
    for dtype in dict.fromkeys([engine_dtype, "float32"]):
        scored = np.asarray(token_logprobs(llm.model_config, weights, tokens, dtype=dtype))
        gap = (scored - sampled)[~np.isnan(sampled)]
        figures = dict(
            mean_gap=np.abs(gap).mean(),
            p99_gap=np.quantile(np.abs(gap), 0.99),
            max_gap=np.abs(gap).max(),
            mean_ratio=np.exp(gap).mean(),
            kl=np.mean(np.expm1(gap) - gap),
        )
        setting = dict(device=jax.devices()[0].device_kind, engine=engine_dtype, trainer=dtype)
        rounded = {name: float(f"{value:.5g}") for name, value in figures.items()}
        print(json.dumps(setting | {"tokens": gap.size} | rounded), flush=True)


if __name__ == "__main__":
    main()
