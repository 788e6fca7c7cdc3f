"""SmolVLM's real weights against transformers, in Python and through the `openai` client."""

import base64
import io

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.tiny import reference_model
from tests.vision.reference import SMOLVLM, red_circle, smolvlm_inputs

QUESTION = "What colour is the circle?"
PROMPT = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
ENGINE = dict(max_model_len=256, num_gpu_blocks_override=16, max_num_batched_tokens=256)


def transformers_answer(image, **options):
    """The expanded prompt, and the greedy tokens with their logprobs."""
    inputs = smolvlm_inputs(PROMPT, [image], **options)
    output = reference_model(SMOLVLM).generate(
        **inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    logprobs = [step[0].log_softmax(-1).max().item() for step in output.logits]
    return prompt, output.sequences[0, len(prompt) :].tolist(), logprobs


def test_it_answers_about_a_tiled_picture_as_transformers_does():
    # Two tiles and the whole. The default size makes thirteen, which take a CPU too long.
    image, options = red_circle().crop((0, 50, 400, 250)), dict(size=dict(longest_edge=1024))
    content = [dict(type="image", image=image), dict(type="text", text=QUESTION)]
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0)
    with LLM(SMOLVLM, devices="cpu", mm_processor_kwargs=options, **ENGINE) as llm:
        (output,) = llm.chat([dict(role="user", content=content)], params)

    prompt, tokens, logprobs = transformers_answer(image, **options)
    (answer,) = output.outputs
    assert (output.prompt_token_ids, answer.token_ids) == (prompt, tokens)
    assert "red" in answer.text.lower()
    ours = [entry[token].logprob for entry, token in zip(answer.logprobs, tokens, strict=True)]
    np.testing.assert_allclose(ours, logprobs, atol=1e-3)


@pytest.mark.wide
def test_it_answers_the_openai_client_as_transformers_does(tmp_path):
    openai = pytest.importorskip("openai")
    from tests.server.harness import Server

    red_circle().save(file := io.BytesIO(), "PNG")
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in ENGINE.items())
    one_tile = ("--mm-processor-kwargs", '{"size": {"longest_edge": 512}}')
    with Server(tmp_path, SMOLVLM, f"{flags} --devices cpu", *one_tile) as server:

        def ask(png):
            url = "data:image/png;base64," + base64.b64encode(png).decode()
            content = [
                dict(type="image_url", image_url=dict(url=url)),
                dict(type="text", text=QUESTION),
            ]
            return server.client.chat.completions.create(
                model="m",
                messages=[dict(role="user", content=content)],
                temperature=0,
                max_tokens=12,
                logprobs=True,
            )

        with pytest.raises(openai.BadRequestError, match="damaged"):
            ask(file.getvalue()[:500])
        reply = ask(file.getvalue())

    prompt, _, logprobs = transformers_answer(red_circle(), size=dict(longest_edge=512))
    (choice,) = reply.choices
    assert reply.usage.prompt_tokens == len(prompt)
    assert "red" in choice.message.content.lower()
    ours = [entry.logprob for entry in choice.logprobs.content]
    np.testing.assert_allclose(ours, logprobs, atol=1e-3)
