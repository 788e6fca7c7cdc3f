"""GRPO in JAX: teaches a small model to answer sums with the right number.

pip install optax
python examples/grpo.py [MODEL] [--steps 25] [--out rewards.json]
"""

import argparse
import json
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

from jaxserve import LLM, SamplingParams
from jaxserve.training import token_logprobs

WIDTH = 20  # of every training batch, so that the update compiles once
ANSWER_TOKENS = 6


def reward(answer, total):
    """1 if the first number in the answer is the sum."""
    first = re.search(r"\d+", answer)
    return float(bool(first) and int(first[0]) == total)


def rollouts(llm, rng, questions, group):
    """Returns the tokens, each token's advantage (0 outside the answers), and the mean reward."""
    pairs = rng.integers(0, 10, (questions, 2))
    prompts = [f"Q: What is {a} + {b}?\nA:" for a, b in pairs]
    outputs = llm.generate(prompts, SamplingParams(n=group, max_tokens=ANSWER_TOKENS), False)

    tokens = np.zeros((questions, group, WIDTH), np.int32)
    answered = np.zeros(tokens.shape, np.float32)
    rewards = np.zeros((questions, group, 1), np.float32)
    for i, output in enumerate(outputs):
        for j, sample in enumerate(output.outputs):
            ids = output.prompt_token_ids + sample.token_ids
            tokens[i, j, : len(ids)] = ids
            answered[i, j, len(output.prompt_token_ids) : len(ids)] = 1
            rewards[i, j] = reward(sample.text, pairs[i].sum())
    # What makes it GRPO: an answer is judged against the others to the same question.
    scores = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    advantages = scores * answered / answered.sum()
    return tokens.reshape(-1, WIDTH), advantages.reshape(-1, WIDTH), float(rewards.mean())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--out", type=Path, help="write the mean reward of each step, as JSON")
    args = parser.parse_args(argv)

    llm = LLM(args.model, max_model_len=512, max_num_seqs=64, max_num_batched_tokens=256, seed=0)
    served = llm.get_weights()
    dtype = next(iter(served.values())).dtype
    weights = {name: jax.device_put(tensor.astype(np.float32)) for name, tensor in served.items()}
    optimizer = optax.adam(args.learning_rate)
    state = jax.jit(optimizer.init)(weights)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(weights, state, tokens, advantages):
        # One update for each batch: the policy's ratio is 1, and there is nothing to clip.
        def loss(weights):
            logprobs = token_logprobs(llm.model_config, weights, tokens, dtype=dtype)
            return -(advantages * logprobs).sum()

        steps, state = optimizer.update(jax.grad(loss)(weights), state)
        return optax.apply_updates(weights, steps), state

    rng, rewards = np.random.default_rng(0), []
    for step in range(args.steps):
        tokens, advantages, mean = rollouts(llm, rng, args.questions, args.group)
        llm.sleep(level=2)  # The update has the card to itself.
        weights, state = jax.block_until_ready(update(weights, state, tokens, advantages))
        llm.wake_up()
        llm.load_weights(weights)

        rewards.append(round(mean, 4))
        print(f"step {step:3}  reward {mean:.3f}", flush=True)
        if args.out:
            args.out.write_text(json.dumps(rewards))
    return rewards


if __name__ == "__main__":
    main()
