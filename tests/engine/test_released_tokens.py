"""With a seed, float32 gives the tokens that release 0.1.0 gave, and its logprobs.

`released_tokens.json` is recorded by running this file with a checkout of that release on
PYTHONPATH. Record it again only to add cases.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from jaxserve import BeamSearchParams, SamplingParams, StructuredOutputsParams
from tests.engines import ROOMY, SMOL, id_prompt

RECORD = Path(__file__).with_name("released_tokens.json")
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}
# The tiny tokenizer spells X, Y and Z with one token each. These biases make the bans matter.
XYZ = {63: 40, 64: 40, 65: 40}
EOS = 2

FILTERS = {
    "greedy": dict(temperature=0, logprobs=3),
    "plain": dict(),
    "cold": dict(temperature=0.6, logprobs=2),
    "top_k 5": dict(top_k=5, temperature=1.5, logprobs=7),
    "top_k 64": dict(top_k=64, temperature=3),
    "top_k 100": dict(top_k=100, temperature=4),
    "top_p": dict(top_p=0.8, temperature=2),
    "min_p": dict(min_p=0.05, temperature=2),
    "top_k 50 and top_p": dict(top_k=50, top_p=0.9, n=3),
    "all filters": dict(top_k=100, top_p=0.8, min_p=0.01, temperature=2, logprobs=2),
    "penalties": dict(repetition_penalty=1.5, presence_penalty=1, frequency_penalty=-0.5, n=2),
    "bias": dict(logit_bias={20: 6, 21: 5.5, 300: -100}, temperature=0.8),
    "allow-list": dict(allowed_token_ids=list(range(100, 140)), top_k=5, logprobs=1),
    "regex": dict(structured_outputs=StructuredOutputsParams(regex="[a-z ]{12}[0-9]{3}"), n=2),
}
TINY = FILTERS | {
    "top_k 1": dict(top_k=1),
    "no logprobs": dict(logprobs=None, top_p=0.95),
    "20 logprobs": dict(logprobs=20, max_tokens=4),
    "prompt logprobs": dict(prompt_logprobs=2, max_tokens=2),
    "only the prompt": dict(prompt_logprobs=0, max_tokens=0),
    "repetition": dict(repetition_penalty=2, temperature=0),
    "presence": dict(presence_penalty=-2, temperature=0.5),
    "frequency": dict(frequency_penalty=2, allowed_token_ids=list(range(60, 66))),
    "300 biases": dict(logit_bias={token: token % 7 - 3 for token in range(50, 350)}),
    "bad word of 1 token": dict(bad_words=["X"], logit_bias=XYZ, temperature=4),
    "bad words of 2 tokens": dict(bad_words=["XX", "YZ", "ZZ"], logit_bias=XYZ, temperature=4),
    "bad words of 3 and 4 tokens": dict(
        bad_words=["XXX", "YYY", "ZZZ", "XYZ", "ZXZ", "YXYX", "XZYY"],
        logit_bias=XYZ,
        temperature=4,
        n=2,
    ),
    "bad words that lead to a dead end": dict(
        bad_words=["XX", "ZXZ"], allowed_token_ids=[63, 65], temperature=9
    ),
    "eos": dict(logit_bias={EOS: 7}, n=3),
    "ignore_eos": dict(logit_bias={EOS: 9}, ignore_eos=True),
    "min_tokens": dict(logit_bias={EOS: 12}, min_tokens=6, n=3),
    "stop ids": dict(stop_token_ids=[63], logit_bias={63: 7}, min_tokens=2, n=2),
    "stop strings": dict(stop=["e", "he"], n=4),
    "stop string kept": dict(
        stop=["XY"], logit_bias=XYZ, temperature=4, min_tokens=5, include_stop_str_in_output=True
    ),
    "json": dict(structured_outputs=StructuredOutputsParams(json=SCHEMA), max_tokens=40),
    "choice": dict(structured_outputs=StructuredOutputsParams(choice=["one", "two", "ten"]), n=3),
    "logits processor": dict(logits_processors=[lambda ids, logits: np.roll(logits, sum(ids))]),
}
SMOLLM = {
    name: FILTERS[name] | dict(n=1, max_tokens=10)
    for name in ("greedy", "plain", "top_k 5", "top_k 100", "top_p", "min_p", "penalties")
} | {
    "bad words": dict(bad_words=["Paris", "the capital of"], temperature=0, max_tokens=10),
    "json": dict(structured_outputs=StructuredOutputsParams(json=SCHEMA), max_tokens=10),
}
BEAMS = {
    "width 1": BeamSearchParams(1, 8),
    "width 4": BeamSearchParams(4, 20),
    "length penalty": BeamSearchParams(3, 12, length_penalty=2.0, early_stopping="never"),
    "stop strings": BeamSearchParams(4, 20, stop=["e", "he", "a"]),
    "bad words": BeamSearchParams(3, 12, bad_words=[*"aeiost", "the"], ignore_eos=True),
    "width 40": BeamSearchParams(40, 3),
}


def flatten(table):
    """The ids in a table of logprobs, and their values."""
    entries = [entry for entry in table or () if entry]
    ids = [token for entry in entries for token in entry]
    values = [each.logprob for entry in entries for each in entry.values()]
    return ids, values


def sample(llm, cases, prompts):
    """All the cases in one batch. For each, what must be equal and what must be close."""
    params = [
        SamplingParams(**dict(seed=seed, max_tokens=20, logprobs=0) | options)
        for seed, options in enumerate(cases.values())
    ]
    found = {}
    for name, output in zip(cases, llm.generate(prompts, params, use_tqdm=False), strict=True):
        prompt_ids, close = flatten(output.prompt_logprobs)
        exact = [prompt_ids]
        for one in output.outputs:
            ids, values = flatten(one.logprobs)
            exact.append([one.token_ids, one.text, one.finish_reason, one.stop_reason, ids])
            close += values
        found[name] = dict(exact=exact, close=close)
    return found


def sample_tiny(llm, cases):
    return sample(llm, cases, [id_prompt(3 + 7 * i % 38, seed=i) for i in range(len(cases))])


def search(llm):
    found = {}
    for name, params in BEAMS.items():
        outputs = llm.beam_search([id_prompt(14, seed=1), id_prompt(33, seed=2)], params)
        exact, close = [], []
        for output in outputs:
            start = len(output.prompt_token_ids)
            for beam in output.sequences[:4]:
                exact.append([beam.tokens[start:], beam.text, beam.finish_reason, beam.stop_reason])
                close.append(beam.cum_logprob)
        found[name] = dict(exact=exact, close=close)
    return found


def run(group, engine, tiny):
    if group == "sampling":
        return sample_tiny(engine(tiny, **ROOMY), TINY)
    if group == "beams":
        return search(engine(tiny, **ROOMY))
    if group == "smollm":
        return sample(engine(SMOL, **ROOMY), SMOLLM, ["The capital of France is"] * len(SMOLLM))
    return sample_tiny(engine(tiny, **ROOMY, logprobs_mode=group), FILTERS)


GROUPS = ["sampling", "beams", "temperature_logprobs", "processed_logprobs", "smollm"]


@pytest.mark.parametrize("group", GROUPS)
def test_seeded_tokens_are_those_of_the_release(group, borrow, tiny_checkpoint):
    released = json.loads(RECORD.read_text())
    for name, found in run(group, borrow, tiny_checkpoint).items():
        expected = released[f"{group}: {name}"]
        assert found["exact"] == expected["exact"], name
        np.testing.assert_allclose(found["close"], expected["close"], 0, 1e-4, err_msg=name)


def record():
    from jaxserve import LLM
    from tests.tiny import make_checkpoint

    def engine(model, **options):
        return LLM(model, devices="cpu", **options)

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        tiny = make_checkpoint(folder)
        for group in GROUPS:
            for name, found in run(group, engine, tiny).items():
                found["close"] = [round(value, 6) for value in found["close"]]
                lines.append(f'"{group}: {name}": {json.dumps(found, separators=(",", ":"))}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
