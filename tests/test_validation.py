import copy
import dataclasses

import numpy as np
import pytest

from jaxserve.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams
from jaxserve.validation import check_beam, check_sampling, check_token_ids

VOCAB = 1000
NAN, INF = float("nan"), float("inf")


def check(**options):
    return check_sampling(SamplingParams(**options), VOCAB, max_logprobs=20)


def test_the_snapshot_keeps_every_option_and_shares_nothing():
    params = SamplingParams(
        n=2, temperature=0.5, top_p=0.9, top_k=5, min_p=0.1, seed=7, max_tokens=9, min_tokens=1,
        stop=["a"], stop_token_ids=[3], presence_penalty=0.1, frequency_penalty=0.2,
        repetition_penalty=1.1, logit_bias={4: 1.0}, allowed_token_ids=[5], bad_words=["b"],
        logits_processors=[max], structured_outputs=StructuredOutputsParams(choice=["c"]),
        logprobs=0, prompt_logprobs=1, skip_special_tokens=False, include_stop_str_in_output=True,
    )  # fmt: skip
    before, snapshot = copy.deepcopy(params), check_sampling(params, VOCAB, 20)
    assert params == snapshot == before
    for value in [*vars(params).values(), params.structured_outputs.choice]:
        if isinstance(value, list | dict):
            value.clear()
    assert snapshot == before


@pytest.mark.parametrize(
    "field, given, normalised",
    [
        ("stop", "end", ["end"]),
        ("stop", None, []),
        ("stop_token_ids", np.array([VOCAB - 1]), [VOCAB - 1]),
        ("bad_words", (" ", "\n", " "), [" ", "\n"]),
        ("logit_bias", {"7": 1, np.int64(8): np.float16(2)}, {7: 1.0, 8: 2.0}),
        ("top_k", -1, 0),
        ("top_k", 2**31, 0),
        ("top_k", np.int8(3), 3),
        ("temperature", 1e-38, 0.0),
        ("temperature", np.float32(0.5), 0.5),
        ("top_p", 1e-60, 1e-30),
        ("seed", -1, None),
        ("seed", -2, 2**64 - 2),
        ("max_tokens", None, None),
        ("max_tokens", 0, 0),
        ("ignore_eos", np.True_, True),
    ],
)
def test_values_are_normalised(field, given, normalised):
    value = getattr(check(**{field: given}), field)
    assert (value, type(value)) == (normalised, type(normalised))


BAD = {
    "n": [0, 1_000_000, True, 1.0],
    "temperature": [-1, NAN, INF, 1e39, 10**400, "1", True],
    "top_p": [0, 1.1, NAN],
    "top_k": [-2, 0.5],
    "output_kind": [3, -1, True, "DELTA"],
    "truncate_prompt_tokens": [0, -2, 1.5],
    "min_p": [-0.1, 2],
    "seed": [2**70, 1.5],
    "max_tokens": [-1, 2**40],
    "min_tokens": [-1, 17],
    "stop": ["", [1], ["\ud800"], ["x" * 2000]],
    "stop_token_ids": [[-1], [VOCAB], [2**40], 3],
    "presence_penalty": [3, NAN],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, 1e-46, INF],
    "logit_bias": [{-1: 1}, {VOCAB: 1}, {"x": 1}, {1: NAN}, {1: 1e39}, [1]],
    "allowed_token_ids": [[], [VOCAB], [2**70]],
    "bad_words": [[""], "word", [str(i) for i in range(5000)]],
    "logits_processors": [[1], max],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [1_000_000],
    "ignore_eos": [1, "no"],
    "structured_outputs": [
        {"regex": "a"},
        StructuredOutputsParams(),
        StructuredOutputsParams(json_object=False),
        StructuredOutputsParams(regex="a", choice=["a"]),
        StructuredOutputsParams(choice=[]),
        StructuredOutputsParams(json="{"),
        StructuredOutputsParams(json={"const": NAN}),
        StructuredOutputsParams(regex="a" * 200_000),
    ],
}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(SamplingParams)])
def test_bad_values_are_refused_by_name(field):
    for value in [object(), *BAD.get(field, [])]:
        with pytest.raises(ValueError, match=f"^{field}"):
            check(**{field: value})


def test_options_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="detokenize"):
        check(stop="a", detokenize=False)
    with pytest.raises(ValueError, match="ignore_eos"):
        check(structured_outputs=StructuredOutputsParams(regex="a"), ignore_eos=True)


def test_an_attribute_that_is_no_option_is_refused():
    params = SamplingParams()
    params.temprature = 0
    with pytest.raises(ValueError, match="temprature"):
        check_sampling(params, VOCAB, 20)


def test_beam_options():
    params = BeamSearchParams(4, 8, 2.0, True, "never", ["a"], ["b"], True)
    assert check_beam(params) == params
    bad = dict(beam_width=65, max_tokens=0, length_penalty=NAN, early_stopping="no", temperature=1)
    for field, value in bad.items():
        with pytest.raises(ValueError, match=f"^{field}"):
            check_beam(dataclasses.replace(params, **{field: value}))


def test_token_ids_become_a_fresh_int32_array():
    source = np.array([0, VOCAB - 1], np.int32)
    for ids in (source, source.astype(np.uint64), source.tolist(), tuple(source)):
        array = check_token_ids("prompt", ids, VOCAB)
        assert (array.dtype, array.tolist()) == (np.int32, [0, VOCAB - 1])
        assert not np.shares_memory(array, source)


@pytest.mark.parametrize(
    "ids",
    [[-1], [VOCAB], [2**32], [2**70], [1, True], [1.0], [[1]], "12", None, np.ones(2), np.eye(2)],
)
def test_bad_token_ids_are_refused(ids):
    with pytest.raises(ValueError, match=r"^prompt must"):
        check_token_ids("prompt", ids, VOCAB)
