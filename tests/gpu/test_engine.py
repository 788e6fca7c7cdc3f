"""Real weights through the kernels, in bfloat16, against transformers in float32.

Without a network, set JAXSERVE_SMOLLM to a folder that holds SmolLM2-135M-Instruct.
"""

import json
import os

import jax
import numpy as np
import pytest

from jaxserve import LLM, BeamSearchParams, SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.gpu

MODEL = os.environ.get("JAXSERVE_SMOLLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
OPTIONS = dict(
    max_model_len=2048, max_num_seqs=64, max_num_batched_tokens=1024, gpu_memory_utilization=0.05
)
QUESTIONS = [
    "What is the capital of France?",
    "Explain why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Give three tips for sleeping well.",
    "Who wrote Hamlet, and what is it about?",
    "How do vaccines work?",
]
BRIEFING = " ".join(f"Rule {i}: keep answer number {i * 7} short and true." for i in range(30))


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, **OPTIONS) as llm:
        assert llm._engine.runner.geometry.kernel != "xla"
        yield llm


@pytest.fixture(scope="module")
def reference():
    """`reference(ids, dtype)` gives transformers' logprob of each token after the first."""
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = {
        dtype: AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).to(device)
        for dtype in ("float32", "bfloat16")
    }

    @torch.inference_mode()
    def logprobs(ids, dtype):
        ids = torch.tensor(ids, device=device)
        table = models[dtype](ids[None]).logits[0, :-1].float().log_softmax(-1)
        return table.gather(1, ids[1:, None])[:, 0].cpu().numpy()

    return logprobs


def rollouts(llm, **options):
    system = {"role": "system", "content": BRIEFING}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    params = SamplingParams(n=8, seed=3, top_k=50, top_p=0.9, max_tokens=48, logprobs=0, **options)
    llm.reset_prefix_cache()
    return llm.chat(chats, params, use_tqdm=False)


def errors(outputs, reference, part):
    """Mean absolute error against float32 transformers: ours, and that of its own bfloat16."""
    ours, theirs = [], []
    for output in outputs:
        for sample in output.outputs[:3]:
            ids, edge = output.prompt_token_ids + sample.token_ids, len(output.prompt_token_ids) - 1
            span = slice(edge) if part == "prompt" else slice(edge, None)
            got = output.prompt_logprobs.values[1:] if part == "prompt" else sample.logprobs.values
            exact = reference(ids, "float32")[span]
            ours.append(got - exact)
            theirs.append(reference(ids, "bfloat16")[span] - exact)
    ours, theirs = (np.abs(np.concatenate(gaps)).mean() for gaps in (ours, theirs))
    print(f"{part} logprobs: off by {ours:.4f}, transformers in bfloat16 by {theirs:.4f}")
    return ours, theirs


def test_answers_real_prompts(llm):
    greedy = SamplingParams(temperature=0, max_tokens=16)
    (answer,) = llm.chat([{"role": "user", "content": QUESTIONS[0]}], greedy)
    assert answer.outputs[0].text == "The capital of France is Paris."
    (beams,) = llm.beam_search("one, two, three, four,", BeamSearchParams(3, 4))
    assert beams.sequences[0].text == " five, six,"
    banned = SamplingParams(temperature=0, max_tokens=2, bad_words=["New York"])
    (statue,) = llm.generate("The Statue of Liberty is in", banned)
    assert statue.outputs[0].text.startswith(" New") and "York" not in statue.outputs[0].text


@pytest.mark.parametrize("part", ["prompt", "sampled"])
def test_logprobs_are_as_close_to_float32_as_transformers_own_bfloat16(llm, reference, part):
    ours, theirs = errors(rollouts(llm, prompt_logprobs=0), reference, part)
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("rows", [1, 5, 20])
def test_a_small_batch_is_as_close(llm, reference, rows):
    params = SamplingParams(n=rows, seed=0, max_tokens=200, logprobs=0, ignore_eos=True)
    outputs = [llm.generate(question, params, use_tqdm=False)[0] for question in QUESTIONS]
    ours, theirs = errors(outputs, reference, "sampled")
    assert ours <= 1.5 * theirs


def test_beams_that_trade_pages_keep_their_own_logprobs(llm, reference):
    before, ours, theirs = llm.stats().steps, [], []
    params = BeamSearchParams(8, 200, ignore_eos=True)
    outputs = llm.beam_search([BRIEFING + question for question in QUESTIONS], params)
    assert llm.stats().steps - before < 210, "the beams waited for the host"
    for output in outputs:
        assert len({tuple(beam.tokens) for beam in output.sequences}) == 8
        for beam in output.sequences:
            exact = reference(beam.tokens, "float32")[-200:].sum()
            ours.append(abs(beam.cum_logprob - exact))
            theirs.append(abs(reference(beam.tokens, "bfloat16")[-200:].sum() - exact))
    print(f"beams: off by {np.mean(ours):.3f}, transformers in bfloat16 by {np.mean(theirs):.3f}")
    assert np.mean(ours) <= 1.5 * np.mean(theirs) and max(ours) <= 2 * max(theirs)


def test_penalties_apply_and_alternatives_are_reported(llm):
    params = SamplingParams(
        temperature=0, max_tokens=64, ignore_eos=True, logprobs=20, frequency_penalty=0.5
    )
    outputs = llm.generate(QUESTIONS, params)
    changed = 0
    for (sample,) in (output.outputs for output in outputs):
        for index, (token, entry) in enumerate(zip(sample.token_ids, sample.logprobs, strict=True)):
            said = sample.token_ids[:index]
            scores = {other: e.logprob - 0.5 * said.count(other) for other, e in entry.items()}
            assert len(scores) >= 20 and scores[token] > max(scores.values()) - 1e-4
            changed += entry[token].rank > 1
    assert changed > 6


def test_each_request_of_a_mixed_batch_gets_its_own_options(llm):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = StructuredOutputsParams(json=schema | {"additionalProperties": False})
    options = [
        dict(structured_outputs=form),
        dict(allowed_token_ids=[504, 3575]),
        dict(temperature=0, bad_words=["six, seven, eight"]),
        dict(logit_bias={2: 100}, min_tokens=9),
        dict(temperature=3, top_k=300, logprobs=0, ignore_eos=True),
    ]
    params = [SamplingParams(n=8, seed=0, max_tokens=40, **own) for own in options]
    outputs = llm.generate(["one, two, three, four,"] * len(options), params)
    samples = zip(*(output.outputs for output in outputs), strict=True)
    for formed, allowed, banned, biased, wide in samples:
        assert json.loads(formed.text).keys() == {"ok"}
        assert set(allowed.token_ids) <= {504, 3575}
        assert "six, seven," in banned.text and "six, seven, eight" not in banned.text
        assert len(biased.token_ids) == 10 and biased.token_ids[-1] == 2
        assert 128 < wide.logprobs.ranks.max() <= 300


def test_sharing_prefixes_changes_logprobs_by_rounding_alone(llm, reference):
    shared = rollouts(llm)
    with LLM(MODEL, shared_prefix_attention=False, **OPTIONS) as other:
        apart = rollouts(other)
    gaps = []
    for first, second in zip(shared, apart, strict=True):
        for a, b in zip(first.outputs, second.outputs, strict=True):
            pairs = zip(a.token_ids, b.token_ids, strict=False)
            same = int(np.cumprod([x == y for x, y in pairs]).sum())
            gaps += np.abs(a.logprobs.values[:same] - b.logprobs.values[:same]).tolist()
    ours, theirs = errors(apart, reference, "sampled")
    print(f"sharing on and off differ by {np.mean(gaps):.4f} over {len(gaps)} tokens")
    assert len(gaps) > 300 and np.mean(gaps) <= theirs and ours <= 1.5 * theirs


@pytest.mark.parametrize(
    "filters",
    [
        dict(top_k=5, top_p=0.8),
        dict(top_p=0.8),
        dict(top_k=70, top_p=0.7),
        dict(top_k=9000, top_p=0.7),
        dict(min_p=0.1),
    ],
)
def test_draws_follow_the_filtered_distribution(llm, filters):
    prompt = "The capital of France is"
    (top,) = llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=20))
    entries = sorted(top.outputs[0].logprobs[0].items(), key=lambda item: item[1].rank)[:20]
    tokens, chances = [t for t, _ in entries], np.exp([e.logprob for _, e in entries])
    chances = chances[: filters.get("top_k")]
    chances /= chances.sum() if filters.get("top_k", 99) <= 20 else 1
    kept = np.cumsum(chances) - chances < filters.get("top_p", 1)
    chances = chances * (kept & (chances >= filters.get("min_p", 0) * chances[0]))
    (output,) = llm.generate(prompt, SamplingParams(n=2048, seed=0, max_tokens=1, **filters))
    drawn = [sample.token_ids[0] for sample in output.outputs]
    shares = [drawn.count(token) / 2048 for token in tokens[: len(chances)]]
    assert sum(shares) == pytest.approx(1)
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.05)


@pytest.mark.parametrize("program", ["copy", "inherit"])
def test_pages_are_copied_a_layer_at_a_time(llm, program):
    runner = llm._engine.runner
    rows = runner.geometry.copy_buckets[-1]
    one_layer = rows * runner.geometry.paged_caches[0].page_bytes
    assert runner.executor.workspace((program, rows)) < 2 * one_layer


def test_nothing_compiles_after_start_up(llm):
    events = []

    def listen(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        rollouts(
            llm, prompt_logprobs=5, bad_words=["the sky"], repetition_penalty=1.2, min_tokens=4
        )
        llm.generate(QUESTIONS, SamplingParams(top_p=0.9, logprobs=7, allowed_token_ids=[5, 6]))
        llm.generate(QUESTIONS, SamplingParams(logits_processors=[lambda _, logits: -logits]))
        llm.beam_search(QUESTIONS, BeamSearchParams(8, 8))
        llm.sleep(1)
        llm.wake_up()
        llm.generate(BRIEFING * 3)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]
