"""Scoring shares the work of a common prefix, and keeps its results compact."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

from jaxserve import SamplingParams
from tests.engines import id_prompt
from tests.tiny import reference_logprobs

CONTEXT = id_prompt(700)["prompt_token_ids"]
ENDINGS = [id_prompt(length, seed=length)["prompt_token_ids"] for length in (1, 4, 9, 30)]


@pytest.mark.parametrize("calls", [1, 4])
def test_four_endings_compute_their_context_once(tiny_llm, tiny_checkpoint, calls):
    before, scores = tiny_llm.stats().prompt_tokens_computed, []
    for endings in [ENDINGS] if calls == 1 else [[ending] for ending in ENDINGS]:
        scores += tiny_llm.score_continuations([CONTEXT] * len(endings), endings)
    assert tiny_llm.stats().prompt_tokens_computed - before < 1000
    for ending, score in zip(ENDINGS, scores, strict=True):
        rows = reference_logprobs(tiny_checkpoint, CONTEXT + ending)[699:-1]
        assert score.token_ids == ending
        np.testing.assert_allclose(score.logprobs, rows[range(len(ending)), ending], atol=1e-3)


def test_borrowed_scores_equal_computed_ones_at_every_width(tiny_llm):
    def score(top):
        params = SamplingParams(max_tokens=0, prompt_logprobs=top)
        return tiny_llm.generate({"prompt_token_ids": CONTEXT[:50]}, params)[0]

    narrow, wide, borrowed = score(2), score(20), score(2)
    assert [output.num_cached_tokens for output in (narrow, wide, borrowed)] == [0, 0, 47]
    for first, second in zip(narrow.prompt_logprobs[1:], borrowed.prompt_logprobs[1:], strict=True):
        assert list(first) == list(second)
    np.testing.assert_allclose(
        narrow.prompt_logprobs.values, borrowed.prompt_logprobs.values, 0, 1e-4
    )
    assert pickle.loads(pickle.dumps(wide)) == wide


def test_is_greedy_holds_only_if_every_token_is_the_best(tiny_llm):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    best = tiny_llm.generate("Hello", params)[0].outputs[0].token_ids
    endings = [best, [*best[:3], best[3] ^ 1], []]
    scores = tiny_llm.score_continuations(["Hello"] * 3, endings)
    assert [score.is_greedy for score in scores] == [True, False, True]


@pytest.mark.parametrize(
    "contexts, continuations, named",
    [
        ("a", ["b"], "contexts"),
        (["a"], ["b", "c"], "1 contexts but 2"),
        ([""], ["b"], r"contexts\[0\] is empty"),
        (["a"], [3], r"continuations\[0\]"),
        (["a"], [[384]], "384"),
    ],
)
def test_bad_pairs_are_refused(tiny_llm, contexts, continuations, named):
    with pytest.raises(ValueError, match=named):
        tiny_llm.score_continuations(contexts, continuations)


def test_thousands_of_prompts_take_the_memory_of_arrays_and_not_of_dicts(tiny_llm):
    count, length, top = 2000, 50, 5
    prompts = [{"prompt_token_ids": [*CONTEXT[:48], *divmod(i, 100)]} for i in range(count)]
    params = SamplingParams(max_tokens=0, prompt_logprobs=top)
    tiny_llm.generate(prompts[:200], params)
    gc.collect()
    tracemalloc.start()
    try:
        outputs = tiny_llm.generate(prompts, params, use_tqdm=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(len(output.prompt_logprobs) == length for output in outputs)
    # A table takes 48 bytes a position, and a dict of six Logprobs over 1,000.
    assert peak / (count * length) < 200
