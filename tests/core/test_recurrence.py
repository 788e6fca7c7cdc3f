"""What a model with recurrent layers computes only once."""

import pytest

from tests.core import fake

PAGE = 16
TEXT = [1 + fake.digest(index) % 6 for index in range(400)]


@pytest.fixture
def engine():
    return fake.FakeEngine(pages=256, page_size=PAGE, sizes=(512,), snapshots=16)


def computed(engine, requests):
    before = engine.scheduler.counts.prompt_tokens_computed
    engine.finish()
    for request in requests:
        assert all(seq.output == fake.expected_output(seq) for seq in request.sequences)
    return engine.scheduler.counts.prompt_tokens_computed - before


@pytest.mark.parametrize("length", [1, 95, 96, 97, 100])
def test_a_group_computes_its_prompt_once(engine, length):
    assert computed(engine, [engine.add(engine.prompt(TEXT[:length]), 5, n=8)]) == length + 7


def test_equal_prompts_that_come_apart_share_all_but_their_ends(engine):
    requests = [engine.add(engine.prompt(TEXT[:110]), 5) for _ in range(4)]
    assert computed(engine, requests) == 110 + 3 * (110 - 96)


def test_the_next_turn_goes_on_from_the_answer_or_from_the_prompt(engine):
    first = engine.add(engine.prompt(TEXT[:100]), 40, stop_ids=())
    computed(engine, [first])
    whole = engine.add(engine.prompt(TEXT[:100] + first.sequences[0].output + [1, 2]), 5)
    # A template may drop the reasoning, and the last tokens of the prompt with it.
    rewritten = engine.add(engine.prompt(TEXT[:95] + TEXT[200:230]), 5)
    computed(engine, [whole, rewritten])
    assert (whole.cached_tokens, rewritten.cached_tokens) == (128, 80)


def test_choices_compute_each_context_once(engine):
    contexts = [TEXT[:64] + TEXT[start : start + 70] for start in (100, 200, 300)]
    prompts = [engine.prompt([*context, last], 0) for context in contexts for last in (1, 2, 3, 4)]
    requests = [engine.add(prompt, 0) for prompt in prompts]
    computed(engine, requests)
    cached = [request.cached_tokens for request in requests]
    assert cached == [0, 112, 112, 112, 0, 112, 112, 112, 48, 112, 112, 112]
    for prompt in prompts:
        assert prompt.scores.table(prompt.length)[1:].tolist() == fake.expected_scores(prompt)


def test_new_weights_void_the_snapshots(engine):
    running = engine.add(engine.prompt(TEXT[:100]), 40, stop_ids=())
    for _ in range(5):
        engine.step(overlap=False)
    engine.scheduler.outdate_pages()
    computed(engine, [running])
    later = engine.prompt(TEXT[:100] + running.sequences[0].output)
    later.name_pages(PAGE)
    assert not any(key in engine.scheduler.recurrence.states for key in later.keys)
