"""Ids, options and forms as callers give them."""

import array
import collections
import dataclasses

import numpy as np
import pytest

from jaxserve import SamplingParams, StructuredOutputsParams
from jaxserve.validation import check_sampling, check_token_ids
from tests.engines import SMOL


def sample(llm, prompt="Hello", **options):
    return llm.generate(prompt, SamplingParams(seed=0, **options), use_tqdm=False)[0].outputs[0]


def test_any_sequence_of_integers_is_ids(tiny_llm):
    import jax.numpy as jnp
    import torch

    ids = [9, 10, 11]
    tensor = torch.tensor(ids)
    forms = [tensor, list(tensor), jnp.array(ids), np.array(ids, object), list(np.array(ids))]
    forms += [array.array("i", ids), collections.deque(ids), collections.UserList(ids)]
    for form in forms:
        assert check_token_ids("ids", form, 12).tolist() == ids
    for form in (tensor.float(), tensor.bool(), tensor[None], tensor[0], b"abc", {9: 1}):
        with pytest.raises(ValueError, match="ids must"):
            check_token_ids("ids", form, 12)
    for prompts in (ids, [ids], tensor, tensor[None], {"prompt_token_ids": tensor}):
        (output,) = tiny_llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        assert output.prompt_token_ids == ids
    (score,) = tiny_llm.score_continuations(tensor[None], [tensor], use_tqdm=False)
    assert score.token_ids == ids


def test_a_set_has_one_order():
    words = {"b", "c", "a", "e", "d"}
    form = StructuredOutputsParams(choice=words)
    params = SamplingParams(stop=words, bad_words=words, structured_outputs=form)
    checked = check_sampling(params, 9, 0)
    assert checked.stop == checked.bad_words == checked.structured_outputs.choice == sorted(words)
    with pytest.raises(ValueError, match="logits_processors"):
        check_sampling(dataclasses.replace(params, logits_processors={min, max}), 9, 0)


def test_a_text_model_refuses_image_options(tiny_llm):
    with pytest.raises(ValueError, match="mm_processor_kwargs"):
        sample(tiny_llm, {"prompt": "a", "mm_processor_kwargs": {"max_pixels": 9}})
    nothing = {"mm_processor_kwargs": {"max_pixels": None}, "multi_modal_data": {"image": []}}
    assert sample(tiny_llm, {"prompt": "a", **nothing}) == sample(tiny_llm, "a")


@pytest.mark.parametrize("form", [{"choice": ["aa"]}, {"grammar": 'root ::= "a" "a"'}])
def test_a_form_that_is_shorter_than_min_tokens_ends_well(tiny_llm, form):
    found = sample(tiny_llm, structured_outputs=StructuredOutputsParams(**form), min_tokens=9)
    assert (found.text, found.finish_reason) == ("aa", "stop")


def test_a_grammar_that_gives_up_says_why(tiny_llm):
    schema = {"type": "object", "properties": {f"k{i}": {"type": "null"} for i in range(1000)}}
    found = sample(tiny_llm, structured_outputs=StructuredOutputsParams(json=schema))
    assert found.finish_reason == "error" and "items; max is" in found.stop_reason


def test_a_budget_ends_the_reasoning_or_is_refused(tiny_llm):
    form = StructuredOutputsParams(choice=["yes"])
    options = dict(thinking_token_budget=2, max_tokens=30)
    found = sample(tiny_llm, "So<think>", structured_outputs=form, **options)
    end = tiny_llm.codec.encode("</think>")
    assert found.token_ids[2 : 2 + len(end)] == end and found.text.endswith("yes")
    assert sample(tiny_llm, "So<think>", structured_outputs=form).text == "yes"
    shaped = StructuredOutputsParams(regex=".*</think>a")
    for other in (dict(allowed_token_ids=[9]), dict(structured_outputs=shaped)):
        with pytest.raises(ValueError, match="thinking_token_budget"):
            sample(tiny_llm, **options, **other)


def test_transformers_is_told_the_hub_name_by_which_it_picks_some_tokenizers(smol_llm):
    assert smol_llm.get_tokenizer().name_or_path == SMOL
