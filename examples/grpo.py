"""GRPO in JAX: teaches a small model to answer sums with the right number.

pip install optax
python examples/grpo.py [MODEL] [--steps 25] [--out rewards.json]
"""

import argparse
import itertools
import json
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxserve import LLM, SamplingParams
from jaxserve.training import token_logprobs

ANSWER_TOKENS = 6
SUMS = list(itertools.product(range(10), repeat=2))
# A fifth are never trained on, in either order.
HELD_OUT = [(a, b) for a, b in SUMS if abs(a - b) in (3, 7)]
TRAINED_ON = [pair for pair in SUMS if pair not in HELD_OUT]


def reward(answer, total):
    """1 if the first number in the answer is the sum."""
    first = re.search(r"\d+", answer)
    return float(bool(first) and int(first[0]) == total)


def ask(llm, pairs, group):
    """Returns the outputs, and their rewards [questions, group]."""
    prompts = [f"Q: What is {a} + {b}?\nA:" for a, b in pairs]
    params = SamplingParams(n=group, max_tokens=ANSWER_TOKENS, logprobs=0)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    rewards = [
        [reward(sample.text, a + b) for sample in output.outputs]
        for output, (a, b) in zip(outputs, pairs, strict=True)
    ]
    return outputs, np.float32(rewards)


def training_batch(outputs, rewards):
    """Returns the tokens, where the answers are, and those tokens' logprobs and advantages."""
    width = ANSWER_TOKENS + max(len(output.prompt_token_ids) for output in outputs)
    width += -width % 4  # The update compiles for each width.
    tokens = np.zeros((*rewards.shape, width), np.int32)
    answered = np.zeros(tokens.shape, bool)
    sampled = np.zeros(tokens.shape, np.float32)
    for i, output in enumerate(outputs):
        for j, sample in enumerate(output.outputs):
            ids = output.prompt_token_ids + sample.token_ids
            answer = slice(len(output.prompt_token_ids), len(ids))
            tokens[i, j, : len(ids)] = ids
            answered[i, j, answer] = True
            sampled[i, j, answer] = sample.logprobs.values
    # What makes it GRPO: an answer is judged against the others to the same question.
    scores = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    advantages = scores[..., None] * answered / answered.sum()
    return [x.reshape(-1, width) for x in (tokens, answered, sampled, advantages)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--inexact", action="store_true", help="for a GPU other than Hopper")
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--out", type=Path, help="write the mean rewards of each step, as JSON")
    args = parser.parse_args(argv)

    exact = not args.inexact
    sizes = dict(max_model_len=512, max_num_seqs=64, max_num_batched_tokens=256)
    llm = LLM(args.model, batch_invariant=exact, quantization=args.quantization, seed=0, **sizes)
    served = llm.get_weights()
    dtype = next(iter(served.values())).dtype
    if args.quantization:  # From rounded weights, small steps would never reach the next FP8 value.
        with LLM(args.model, devices="cpu", **sizes) as original:
            served = original.get_weights()
    weights = {name: jax.device_put(tensor.astype(np.float32)) for name, tensor in served.items()}
    optimizer = optax.adam(args.learning_rate)
    state = jax.jit(optimizer.init)(weights)
    policy = partial(token_logprobs, llm.model_config, dtype=dtype, batch_invariant=exact)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(weights, state, tokens, answered, sampled, advantages):
        # With one update for each batch, the ratio is 1 and there is nothing to clip.
        def loss(weights):
            log_ratios = jnp.where(answered, policy(weights, tokens) - sampled, 0)
            return -(advantages * jnp.exp(log_ratios)).sum(), abs(log_ratios).max()

        gradients, gap = jax.grad(loss, has_aux=True)(weights)
        steps, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, steps), state, gap

    rng = np.random.default_rng(0)
    history = {"trained on": [], "held out": []}
    for step in range(args.steps):
        _, held_out = ask(llm, HELD_OUT, args.group)
        outputs, rewards = ask(llm, rng.choice(TRAINED_ON, args.questions), args.group)
        llm.sleep(level=2)  # The update has the card to itself.
        batch = training_batch(outputs, rewards)
        weights, state, gap = jax.block_until_ready(update(weights, state, *batch))
        assert gap == 0 or not exact, f"the ratio is not exactly 1: a logprob is off by {gap}"
        llm.wake_up()
        llm.load_weights(weights)

        history["trained on"].append(round(float(rewards.mean()), 4))
        history["held out"].append(round(float(held_out.mean()), 4))
        means = "  ".join(f"{name} {means[-1]:.3f}" for name, means in history.items())
        print(f"step {step:3}  {means}  largest log ratio {gap:g}", flush=True)
        if args.out:
            args.out.write_text(json.dumps(history))
    return history


if __name__ == "__main__":
    main()
