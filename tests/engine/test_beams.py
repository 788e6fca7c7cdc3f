"""Beam search finds what transformers' `generate(num_beams=...)` finds, in the same order."""

import itertools
import shutil

import numpy as np
import pytest

from jaxserve import BeamSearchParams, SamplingParams
from tests.engines import ROOMY, TIGHT, id_prompt, preempting
from tests.tiny import edit_json, reference_model

# Many, so that random weights often end a beam early.
EOS_IDS = [2, *range(100, 384, 12)]
SETTINGS = list(itertools.product([1.0, 0.0, 2.0, -0.5], [False, True, "never"]))


@pytest.fixture(scope="module")
def folder(tiny_checkpoint, tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint, tmp_path_factory.mktemp("beams") / "model")
    edit_json(folder / "generation_config.json", eos_token_id=EOS_IDS)
    return folder


def assert_equals_transformers(folder, params, output, **options):
    import torch

    prompt = output.prompt_token_ids
    expected = reference_model(folder).generate(
        torch.tensor([prompt]),
        num_beams=params.beam_width,
        num_return_sequences=params.beam_width,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty,
        early_stopping=params.early_stopping,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    lengths = (expected.beam_indices >= 0).sum(1).tolist()
    rows = zip(expected.sequences.tolist(), lengths, strict=True)
    assert [beam.tokens for beam in output.sequences] == [r[: len(prompt) + n] for r, n in rows]
    sums = expected.sequences_scores.numpy() * np.float64(lengths) ** params.length_penalty
    np.testing.assert_allclose([beam.cum_logprob for beam in output.sequences], sums, atol=1e-3)
    for beam in output.sequences:
        assert beam.finish_reason == ("stop" if beam.tokens[-1] in EOS_IDS else "length")


@pytest.mark.parametrize("width", [2, 3, 8, 32])
def test_every_penalty_and_stopping_rule(borrow, folder, width):
    llm, endings = borrow(folder, **ROOMY), set()
    for index, (penalty, early) in enumerate(SETTINGS):
        params = BeamSearchParams(width, 12, length_penalty=penalty, early_stopping=early)
        (output,) = llm.beam_search(id_prompt(1 + 3 * index, seed=100 * width + index), params)
        assert_equals_transformers(folder, params, output)
        endings |= {beam.finish_reason for beam in output.sequences}
    assert endings == {"stop", "length"}


@pytest.mark.parametrize("width", [3, 7])
def test_beside_samples(borrow, folder, width):
    llm, endings = borrow(folder, **ROOMY), set()
    sampling = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    (alone,) = llm.generate(id_prompt(20), sampling)
    engine = llm._engine
    for index, (penalty, early) in enumerate(SETTINGS[:9]):
        params = BeamSearchParams(width, 22, length_penalty=penalty, early_stopping=early)
        prompts = [id_prompt(12 + index, index), id_prompt(20), id_prompt(30 + index, 9 + index)]
        first, sample, second = requests = engine.prepare(prompts, [params, sampling, params])
        engine.add(requests)
        before = llm.stats().steps
        while engine.busy:
            engine.step()
        assert llm.stats().steps - before <= 42
        assert sample.sequences[0].output == alone.outputs[0].token_ids
        for output in map(engine.beam_output, (first, second)):
            assert_equals_transformers(folder, params, output)
            endings |= {beam.finish_reason for beam in output.sequences}
    assert endings == {"stop", "length"}


def test_a_search_that_meets_nan_fails_alone(borrow, folder):
    engine, params = borrow(folder, **ROOMY)._engine, BeamSearchParams(3, 22, 2.0)
    doomed, sound = requests = engine.prepare([id_prompt(20, 1), id_prompt(20, 2)], [params] * 2)
    engine.add(requests)
    while not doomed.sequences[0].output:
        engine.step()
    buffers, page = engine.runner.executor.buffers, doomed.sequences[0].lease.pages[0]
    buffers["kv"] = [(pages.at[page].set(np.nan),) for (pages,) in buffers["kv"]]
    while engine.busy:
        engine.step()
    (failure,) = engine.beam_output(doomed).sequences
    assert failure.finish_reason == "error" and "NaN" in failure.stop_reason
    assert_equals_transformers(folder, params, engine.beam_output(sound))


def test_attention_shares_the_pages_that_all_beams_hold_and_no_others(borrow, folder, monkeypatch):
    # Wherever sharing is allowed it is then used, so a page that was traded away would be read.
    monkeypatch.setattr("jaxserve.ops.attention.sharing.TILE_COST", 0)
    monkeypatch.setattr("jaxserve.runtime.batch.REPLAN_EVERY", 3)
    params = BeamSearchParams(4, 70, 2.0, early_stopping="never")
    for output in borrow(folder, **ROOMY).beam_search([id_prompt(40), id_prompt(45)], params):
        assert_equals_transformers(folder, params, output)


def test_under_preemption(borrow, folder):
    llm = borrow(folder, **TIGHT)
    params = BeamSearchParams(3, 24, 2.0, early_stopping="never")
    with preempting(llm):
        outputs = llm.beam_search([id_prompt(5 + seed, seed) for seed in range(20)], params)
    for output in outputs:
        assert_equals_transformers(folder, params, output)


def test_bad_words_are_banned_without_renormalising(borrow, folder):
    llm, prompt = borrow(folder, **ROOMY), id_prompt(9)
    tokenizer, params = llm.get_tokenizer(), BeamSearchParams(4, 8)
    said = {token for beam in llm.beam_search(prompt, params)[0].sequences for token in beam.tokens}
    params.bad_words = [w for t in said - {*EOS_IDS} if (w := tokenizer.decode([t])).isalnum()]
    banned = [tokenizer.encode(space + word) for word in params.bad_words for space in ("", " ")]
    (output,) = llm.beam_search(prompt, params)
    assert params.bad_words
    assert_equals_transformers(folder, params, output, bad_words_ids=banned)


def test_width_one_is_greedy_and_ignore_eos_runs_to_the_length(borrow, folder):
    llm, prompt = borrow(folder, **ROOMY), id_prompt(9)
    (beam,) = llm.beam_search(prompt, BeamSearchParams(1, 50, ignore_eos=True))[0].sequences
    params = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
    (greedy,) = llm.generate(prompt, params)[0].outputs
    assert (beam.tokens[9:], beam.text) == (greedy.token_ids, greedy.text)
    assert set(greedy.token_ids[:-1]) & set(EOS_IDS)


def test_a_stop_string_ends_a_beam_and_may_be_kept(tiny_llm):
    prompt = id_prompt(9)
    cut, kept = (
        tiny_llm.beam_search(prompt, BeamSearchParams(4, 30, 0.0, stop=[*"aeo"], **options))[0]
        for options in ({}, dict(include_stop_str_in_output=True))
    )
    for short, long in zip(cut.sequences, kept.sequences, strict=True):
        assert short.stop_reason in "aeo" and not {*"aeo"} & {*short.text}
        assert long.text == short.text + short.stop_reason
        assert tiny_llm.get_tokenizer().decode(short.tokens[9:], True).startswith(long.text)


def test_beams_compute_and_hold_their_prompt_once(borrow, tiny_checkpoint):
    # Eight copies of this prompt would take 40 pages.
    llm = borrow(tiny_checkpoint, **TIGHT, enable_prefix_caching=False)
    before = llm.stats()
    (output,) = llm.beam_search(id_prompt(70), BeamSearchParams(8, 8))
    assert len(output.sequences) == 8 and llm.stats().preemptions == before.preemptions
    assert llm.stats().prompt_tokens_computed - before.prompt_tokens_computed == 69 + 8


def test_a_search_that_could_never_fit_is_refused_at_once(tight_llm):
    with pytest.raises(ValueError, match=r"beam_width=8 .* 16 KV pages, and there are 12"):
        tight_llm.beam_search(id_prompt(10), BeamSearchParams(8, 8))
