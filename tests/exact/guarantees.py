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


def roll_out(llm, prompts, tokens, indices=None, **options):
    """The outputs of some of the prompts, each with filters and a seed that follow its index."""
    indices = range(len(prompts)) if indices is None else indices
    common = dict(temperature=TEMPERATURE, max_tokens=tokens, ignore_eos=True, logprobs=0)
    common |= dict(detokenize=False) | options
    params = [SamplingParams(seed=index, **common, **FILTERS[index % 4]) for index in indices]
    return llm.generate([prompts[index] for index in indices], params, False)


def crowd_and_alone(llm, prompts, tokens):
    """The first that is alone finds the prefix cache empty, and the others a part of their own."""
    crowd = roll_out(llm, prompts, tokens, n=2)
    llm.reset_prefix_cache()
    return crowd, [roll_out(llm, prompts, tokens, [index])[0] for index in range(len(prompts))]


def sampled(outputs):
    """The logprobs of each first sample, which a seed draws alike whatever n is."""
    return np.float32([output.outputs[0].logprobs.values for output in outputs])


def bits(outputs):
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    return tokens, sampled(outputs).view(np.int32).tolist()


def scored(llm, outputs, temperature=TEMPERATURE):
    contexts = [output.prompt_token_ids for output in outputs]
    answers = [output.outputs[0].token_ids for output in outputs]
    scores = llm.score_continuations(contexts, answers, False, temperature=temperature)
    return np.float32([score.logprobs for score in scores])


def image_prompts():
    """For a tiny checkpoint's vocabulary. One image is used twice, and one prompt has none."""
    from tests.vision.reference import IMAGE, noise, prompt_with

    sizes = [[(290, 140), (64, 140)], [(64, 140)], [], [(100, 200)]]
    return [
        dict(
            prompt_token_ids=prompt_with(*[IMAGE] * len(own)),
            multi_modal_data=dict(image=[noise(*size) for size in own]),
        )
        for own in sizes
    ]


def assert_images_change_no_bit(llm, tokens=12):
    """Prompt logprobs are raw, so these samples are drawn at a temperature of 1."""
    prompts = image_prompts()
    options = dict(temperature=1, allowed_token_ids=list(range(8, 384)))  # no placeholders
    crowd = roll_out(llm, prompts, tokens, n=2, **options)
    llm.reset_prefix_cache()
    alone = [roll_out(llm, prompts, tokens, [index], **options)[0] for index in range(4)]
    assert bits(alone) == bits(crowd)

    llm.reset_prefix_cache()
    answered = [
        prompt | dict(prompt_token_ids=prompt["prompt_token_ids"] + output.outputs[0].token_ids)
        for prompt, output in zip(prompts, crowd, strict=True)
    ]
    scores = llm.generate(answered, SamplingParams(max_tokens=0, prompt_logprobs=0), False)
    found = np.float32([output.prompt_logprobs.values[-tokens:] for output in scores])
    np.testing.assert_array_equal(found, sampled(crowd))


def training_batch(outputs):
    """The tokens [rows, length], and where the first samples are among them."""
    rows = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int32)
    answered = np.zeros(tokens.shape, bool)
    for index, (row, output) in enumerate(zip(rows, outputs, strict=True)):
        tokens[index, : len(row)] = row
        answered[index, len(output.prompt_token_ids) : len(row)] = True
    return tokens, answered


def trained(config, weights, outputs, learns="", **options):
    """The samples' logprobs as `jax.value_and_grad` sees them, and the gradient of their sum.

    That is for the tensors with `learns` in their names.
    """
    tokens, answered = training_batch(outputs)
    learned = {name: tensor for name, tensor in weights.items() if learns in name}
    frozen = {name: tensor for name, tensor in weights.items() if name not in learned}

    def loss(learned, frozen):
        weights = learned | frozen
        logprobs = token_logprobs(config, weights, tokens, temperature=TEMPERATURE, **options)
        return (logprobs * answered).sum(), logprobs

    (_, logprobs), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(learned, frozen)
    return np.asarray(logprobs)[answered].reshape(len(outputs), -1), gradients


def gradient_error(found, wanted):
    """The largest relative error of any tensor."""
    pairs = [(np.float32(found[name]), np.float32(wanted[name])) for name in wanted]
    return max(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-3) for a, b in pairs)
