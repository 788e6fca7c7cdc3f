"""The engine configurations that tests share, and the checks that they make on any engine."""

import contextlib

import numpy as np

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ROOMY = dict(
    block_size=16,
    num_gpu_blocks_override=512,
    max_model_len=1024,
    max_num_batched_tokens=64,
    max_num_seqs=64,
)
# Chunks every prompt, and preempts as soon as a few sequences run together.
TIGHT = dict(
    block_size=16, num_gpu_blocks_override=12, max_model_len=128, max_num_batched_tokens=16
)
DRAFTS = dict(speculative_config={"method": "ngram", "num_speculative_tokens": 3})


def assert_clean(llm):
    """No request is left, and every page is free by a recount of all references."""
    stats = llm.stats()
    assert (stats.requests, stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0, 0)
    llm._engine.scheduler.audit()


@contextlib.contextmanager
def preempting(llm):
    """Fails unless the block really made the engine preempt."""
    before = llm.stats().preemptions
    yield
    assert llm.stats().preemptions > before, "nothing was preempted"


@contextlib.contextmanager
def only_pages(llm, count):
    """Holds all the other pages. An engine with a smaller pool would have to be compiled anew."""
    pool = llm._engine.scheduler.pool
    lease = pool.open()
    assert pool.extend(lease, (pool.available - count) * pool.page_size)
    try:
        yield
    finally:
        pool.close(lease)


def id_prompt(length, seed=0):
    """A random prompt without special tokens, for a tiny checkpoint or a larger one."""
    return {"prompt_token_ids": np.random.default_rng(seed).integers(8, 384, length).tolist()}


def assert_matches_transformers(model, output, atol=1e-3):
    """Every logprob in a `RequestOutput`, of prompt and samples, alternatives included."""
    from tests.tiny import reference_logprobs

    prompt = output.prompt_token_ids
    for sample in output.outputs:
        expected = reference_logprobs(model, prompt + sample.token_ids)
        assert len(output.prompt_logprobs) == len(prompt) and output.prompt_logprobs[0] is None
        assert len(sample.logprobs) == len(sample.token_ids)
        entries = [*output.prompt_logprobs[1:], *sample.logprobs]
        tokens = [*prompt[1:], *sample.token_ids]
        for token, entry, row in zip(tokens, entries, expected[:-1], strict=True):
            assert next(iter(entry)) == token
            for other, found in entry.items():
                assert abs(found.logprob - row[other]) < atol
                assert (row > row[other] + atol).sum() < found.rank
                assert found.rank <= (row >= row[other] - atol).sum()
