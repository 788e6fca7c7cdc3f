"""Ctrl-C anywhere, and again during the clean-up, leaves a clean engine that answers as before."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxserve import SamplingParams
from tests.engines import assert_clean, id_prompt
from tests.interrupts import seeded

EXAMPLES = int(os.environ.get("INTERRUPT_EXAMPLES", 44))
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
SAMPLED = SamplingParams(n=4, seed=0, max_tokens=4, ignore_eos=True)
# Together they need more pages than the tight engine has.
PROMPTS = [id_prompt(46, seed) for seed in range(3)]


def answer(llm):
    return llm.generate(id_prompt(20), GREEDY, use_tqdm=False)[0].outputs[0].token_ids


def test_an_interrupted_generate_leaves_nothing_behind(tight_llm):
    def generate():
        tight_llm.generate(PROMPTS, SAMPLED, use_tqdm=False)

    expected = answer(tight_llm)
    generate()
    trials = seeded(generate, np.random.default_rng(0), EXAMPLES)
    for index, interrupts in enumerate(trials):
        interrupts.run(generate)
        if index % 2:  # Either call may be the one that has to finish the clean-up.
            assert_clean(tight_llm)
        assert answer(tight_llm) == expected
        assert_clean(tight_llm)
    assert sum(interrupts.raised == 2 for interrupts in trials) > EXAMPLES // 3
    assert gc.isenabled()
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(answer, tight_llm).result(timeout=600) == expected


def test_requests_that_are_stepped_by_hand_all_end_after_an_interrupt(tight_llm):
    engine = tight_llm.llm_engine

    def add_requests():
        for index, prompt in enumerate(PROMPTS):
            engine.add_request(str(index), prompt, SAMPLED)

    def finish():
        for _ in range(200):
            if not engine.has_unfinished_requests():
                return
            engine.step()
        raise AssertionError("a request never ended")

    expected = answer(tight_llm)
    add_requests()
    finish()
    add_requests()
    for interrupts in seeded(finish, np.random.default_rng(1), EXAMPLES // 4):
        add_requests()
        interrupts.run(finish)
        finish()
        assert answer(tight_llm) == expected
        assert_clean(tight_llm)
