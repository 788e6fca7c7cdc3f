"""The three guarantees of `batch_invariant=True`, as checks for any engine on any device."""

import jax
import numpy as np

from jaxserve import SamplingParams
from jaxserve.training import token_logprobs

TEMPERATURE = 0.7
EXACT = dict(batch_invariant=True, logprobs_mode="temperature_logprobs")
FILTERS = [
    {},
    dict(top_k=50, top_p=0.9),
    dict(top_p=0.999),  # too wide for the shortlist
    dict(repetition_penalty=1.3, frequency_penalty=0.3, min_p=0.01),
]


def nested_prompts(count, system, longest, vocabulary=384):
    """Prompts in fours under a question, and all under one prefix of `system` tokens."""
    rng = np.random.default_rng(count)

    def ids(length):
        return rng.integers(8, vocabulary, length).tolist()

    prefix = ids(system)
    prompts = []
    for index in range(count):
        if index % 4 == 0:
            question = ids(longest - system - 30 if index == 0 else rng.integers(1, system))
        prompts.append({"prompt_token_ids": prefix + question + ids(rng.integers(1, 30))})
    return prompts


def params_for(index, tokens, n=1):
    options = dict(temperature=TEMPERATURE, max_tokens=tokens, ignore_eos=True, logprobs=0)
    return SamplingParams(n=n, seed=index, detokenize=False, **options, **FILTERS[index % 4])


def roll_out(llm, prompts, tokens, indices=None, n=1):
    """The outputs of some of the prompts, each with options and a seed that follow its index."""
    indices = range(len(prompts)) if indices is None else indices
    params = [params_for(index, tokens, n) for index in indices]
    return llm.generate([prompts[index] for index in indices], params, False)


def bits(output):
    """Of the first sample, which a seed draws alike whatever n is."""
    sample = output.outputs[0]
    return list(sample.token_ids), sampled(output).tobytes()


def sampled(output):
    return np.asarray(output.outputs[0].logprobs.values, np.float32)


def scored(llm, outputs):
    contexts = [output.prompt_token_ids for output in outputs]
    answers = [output.outputs[0].token_ids for output in outputs]
    scores = llm.score_continuations(contexts, answers, False, temperature=TEMPERATURE)
    return np.float32([score.logprobs for score in scores])


def training_batch(outputs):
    """The tokens [rows, length], and where the first samples are among them."""
    rows = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int32)
    answered = np.zeros(tokens.shape, bool)
    for index, (row, output) in enumerate(zip(rows, outputs, strict=True)):
        tokens[index, : len(row)] = row
        answered[index, len(output.prompt_token_ids) : len(row)] = True
    return tokens, answered


def trained(config, weights, outputs, **options):
    """The samples' logprobs as `jax.value_and_grad` sees them, and the gradient of their sum."""
    tokens, answered = training_batch(outputs)

    def loss(weights):
        logprobs = token_logprobs(config, weights, tokens, temperature=TEMPERATURE, **options)
        return (logprobs * answered).sum(), logprobs

    (_, logprobs), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(weights)
    return np.asarray(logprobs)[answered].reshape(len(outputs), -1), gradients


def gradient_error(found, wanted):
    """The largest relative error of any tensor."""
    pairs = [(np.float32(found[name]), np.float32(wanted[name])) for name in wanted]
    return max(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-3) for a, b in pairs)
