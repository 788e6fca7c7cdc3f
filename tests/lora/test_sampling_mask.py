"""`return_sampling_mask`, on the engine of the adapters' tests."""

import dataclasses

import numpy as np
import pytest

from jaxserve import RequestOutputKind, SamplingParams
from tests.engines import id_prompt, preempting
from tests.tiny import reference_logprobs

COMMON = dict(n=2, max_tokens=30, ignore_eos=True, seed=0, logprobs=0)


def kept_by_transformers(logprobs, params):
    import torch
    import transformers

    scores = torch.tensor(logprobs) / params.temperature
    if params.allowed_token_ids:
        scores[:, np.setdiff1d(np.arange(scores.shape[1]), params.allowed_token_ids)] = -np.inf
    scores = transformers.TopKLogitsWarper(params.top_k)(None, scores)
    if params.top_p < 1:
        scores = transformers.TopPLogitsWarper(params.top_p)(None, scores)
    scores = transformers.MinPLogitsWarper(params.min_p)(None, scores)
    return [np.flatnonzero(row > -np.inf).tolist() for row in scores.numpy()]


def test_renormalizing_over_the_mask_gives_the_processed_logprobs(llm, base):
    cases = [
        SamplingParams(top_k=5, **COMMON),
        SamplingParams(top_k=50, top_p=0.8, temperature=1.5, **COMMON),
        SamplingParams(top_k=100, min_p=0.01, temperature=0.7, **COMMON),
        SamplingParams(top_k=300, **COMMON),  # more than the shortlist holds
        SamplingParams(top_k=20, allowed_token_ids=[31, 32, 383], **COMMON),
        SamplingParams(top_k=3, logits_processors=[lambda _, logits: logits], **COMMON),
    ]
    with preempting(llm):
        outputs = llm.generate([id_prompt(40, seed) for seed in range(6)], cases, use_tqdm=False)
    for params, output in zip(cases, outputs, strict=True):
        for sample in output.outputs:
            rows = reference_logprobs(base, output.prompt_token_ids + sample.token_ids)[39:-1]
            masks = sample.sampling_mask.token_ids
            assert masks == kept_by_transformers(rows, params)
            expected = [
                row[token] - np.logaddexp.reduce(row[mask])
                for row, token, mask in zip(
                    rows / params.temperature, sample.token_ids, masks, strict=True
                )
            ]
            np.testing.assert_allclose(sample.logprobs.values, expected, atol=1e-3)


def test_every_token_that_ties_with_the_last_is_listed(llm):
    params = SamplingParams(top_k=2, max_tokens=1, logits_processors=[lambda _, x: 0 * x])
    (output,) = llm.generate(id_prompt(3), params, use_tqdm=False)
    assert output.outputs[0].sampling_mask.token_ids == [list(range(384))]


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE])
def test_a_stream_has_a_mask_for_each_token_up_to_its_stop(llm, kind):
    params = SamplingParams(top_k=4, max_tokens=8, seed=0, ignore_eos=True)
    whole = llm.generate(id_prompt(5), params, use_tqdm=False)[0].outputs[0]
    stop = whole.token_ids[4]
    params = dataclasses.replace(params, output_kind=kind, stop_token_ids=[stop])
    llm.llm_engine.add_request("0", id_prompt(5), params)
    samples = []
    while llm.llm_engine.has_unfinished_requests():
        samples += [output.outputs[0] for output in llm.llm_engine.step()]
    assert all(len(each.sampling_mask.token_ids) == len(each.token_ids) for each in samples)
    parts = samples if kind is RequestOutputKind.DELTA else samples[-1:]
    masks = [mask for each in parts for mask in each.sampling_mask.token_ids]
    assert masks == whole.sampling_mask.token_ids[: whole.token_ids.index(stop) + 1]


def test_sampling_needs_a_top_k_and_greedy_decoding_has_no_mask(llm, tiny_llm):
    with pytest.raises(ValueError, match="top_k: with return_sampling_mask"):
        llm.generate(id_prompt(3), SamplingParams(top_p=0.5), use_tqdm=False)
    for engine, temperature in ((llm, 0), (tiny_llm, 1)):
        params = SamplingParams(temperature=temperature, top_k=5, max_tokens=2)
        assert engine.generate(id_prompt(3), params, False)[0].outputs[0].sampling_mask is None
