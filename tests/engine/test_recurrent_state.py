"""With recurrent layers too, an answer does not depend on how its work was cut up or shared."""

import pytest

from jaxserve import SamplingParams
from tests.engine.test_scheduling import PARAMS, PROMPTS, assert_same, flatten
from tests.engine.test_speculation import COMMON, accepting
from tests.engines import DRAFTS, TIGHT, assert_matches_transformers, id_prompt, preempting
from tests.tiny import make_checkpoint


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture
def llm(borrow, hybrid):
    return borrow(hybrid, **TIGHT, **DRAFTS, max_num_seqs=8)


def test_right_and_wrong_drafts_match_transformers(llm, hybrid):
    params = SamplingParams(**COMMON, n=5, prompt_logprobs=1)
    with accepting(llm), preempting(llm):
        (output,) = llm.generate(id_prompt(20), params)
    assert_matches_transformers(hybrid, output)


@pytest.mark.wide
def test_a_crowd_changes_nothing(llm):
    alone = []
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        llm.reset_prefix_cache()
        alone += llm.generate(prompt, params)
    with preempting(llm):
        assert_same(llm.generate(PROMPTS, PARAMS), map(flatten, alone))


def test_the_states_are_in_the_memory_plan(llm):
    states = llm._engine.runner.executor.buffers["states"]
    size = sum(buffer.nbytes for layer in states for buffer in layer)
    assert llm._engine.memory_plan.claims["recurrent states (8 sequences, 4 snapshots)"] == size
