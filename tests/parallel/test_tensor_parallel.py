"""Tensor parallelism on simulated devices, against one device and against transformers."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, BeamSearchParams, SamplingParams
from jaxserve.ops.backend import Backend
from tests.engines import SMOL, TIGHT, assert_matches_transformers, id_prompt, preempting
from tests.tiny import make_checkpoint
from tests.vision import test_engine as vision

# One size of each program but `forward`, since compiling is most of what these tests cost.
SMALL = dict(TIGHT, max_num_seqs=4)
SCORED = SamplingParams(n=2, max_tokens=24, ignore_eos=True, seed=0, logprobs=2, prompt_logprobs=2)
PROMPTS = [id_prompt(length, seed=length) for length in (61, 47, 30)]


def generate(llm, prompts=PROMPTS, params=SCORED):
    return llm.generate(prompts, params, use_tqdm=False)


def assert_same(outputs, expected):
    for output, other in zip(outputs, expected, strict=True):
        for sample, twin in zip(output.outputs, other.outputs, strict=True):
            assert sample.token_ids == twin.token_ids
            ours, theirs = (
                [
                    next(iter(entry.values())).logprob
                    for entry in [*o.prompt_logprobs[1:], *s.logprobs]
                ]
                for o, s in ((output, sample), (other, twin))
            )
            np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Two KV heads, so four devices must repeat them. Every bias must be added exactly once."""
    return make_checkpoint(tmp_path_factory.mktemp("old"), attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    return make_checkpoint(folder, seed=1, attention_bias=True, mlp_bias=True)


@pytest.fixture
def alone(borrow, old):
    return borrow(old, **SMALL)


@pytest.fixture
def four(borrow, old):
    return borrow(old, tensor_parallel_size=4, **SMALL)


@pytest.mark.parametrize("size", [2, 4])
def test_text_matches_one_device_under_preemption(borrow, old, alone, size):
    llm = borrow(old, tensor_parallel_size=size, **SMALL)
    with preempting(llm):
        outputs = generate(llm)
    assert_same(outputs, generate(alone))
    assert_matches_transformers(old, outputs[0])


def test_fused_products_add_each_residual_once(tmp_path, monkeypatch):
    uses = set()

    def matvec(x, weight, norm=None, gated=False, addend=None, dtype=None):
        uses.add((bool(norm), gated, addend is not None))
        if norm:
            x *= norm.scale * jax.lax.rsqrt((x * x).mean() + norm.eps)
        y = weight.reshape(1 + gated, -1, x.shape[1]) @ x[0]
        y = (jax.nn.silu(y[0]) * y[1])[None] if gated else y
        return y if addend is None else y + addend.ravel()

    linear = Backend.linear

    def fuse_single_rows(_, x, *weights, **options):
        return linear(Backend("hopper" if len(x) == 1 else "xla"), x, *weights, **options)

    monkeypatch.setattr("jaxserve.ops.linear.matvec.matvec", matvec)
    monkeypatch.setattr(Backend, "linear", fuse_single_rows)
    monkeypatch.setenv("JAXSERVE_CACHE_GIB", "0")  # its keys know nothing of these patches
    # No other test has these sizes, so none shares the traces of its layers.
    folder = make_checkpoint(tmp_path, "qwen2", hidden_size=128, intermediate_size=128)
    with LLM(folder, tensor_parallel_size=2, **dict(TIGHT, max_num_seqs=1)) as llm:
        assert_matches_transformers(folder, generate(llm, [id_prompt(14)])[0])
    head = False, False, False
    assert uses == {(True, False, True), (True, True, False), (False, False, True), head}


@pytest.mark.parametrize("size", [2, 4])
def test_vision_matches_one_device_under_preemption(borrow, vision_checkpoint, size):
    options = dict(SMALL, max_model_len=160)
    prompts = [vision.request([vision.noise(290, 140, seed)]) for seed in range(3)]
    llm = borrow(vision_checkpoint, tensor_parallel_size=size, **options)
    with preempting(llm):
        outputs = generate(llm, prompts)
    assert_same(outputs, generate(borrow(vision_checkpoint, **options), prompts))
    vision.assert_matches_transformers(vision_checkpoint, prompts[0], outputs[0])


@pytest.fixture(scope="module")
def vision_checkpoint(tmp_path_factory):
    """With a vocabulary that two devices can divide and four cannot."""
    return make_checkpoint(tmp_path_factory.mktemp("vision"), "qwen2_5_vl", vocab_size=386)


@pytest.mark.wide
def test_smollm_on_three_devices():
    options = dict(TIGHT, num_gpu_blocks_override=3, max_model_len=48, max_num_batched_tokens=4)
    prompts = ["The capital of France is", "one, two, three, four,"]
    params = SamplingParams(temperature=0, max_tokens=14, logprobs=2, prompt_logprobs=2)
    with LLM(SMOL, devices="cpu", tensor_parallel_size=3, **options) as llm, preempting(llm):
        outputs = generate(llm, prompts, params)
    assert outputs[0].outputs[0].text.startswith(" Paris")
    for output in outputs:
        assert_matches_transformers(SMOL, output)


def test_beams_and_constraints_match_one_device(alone, four):
    free = generate(alone, PROMPTS[2])[0].outputs[0].token_ids
    word = alone.get_tokenizer().decode(next(token for token in free if token > 264))
    params = SamplingParams(**vars(SCORED) | dict(bad_words=[word], repetition_penalty=1.3))
    outputs = generate(four, PROMPTS[2], params)
    assert outputs[0].outputs[0].token_ids != free
    assert_same(outputs, generate(alone, PROMPTS[2], params))

    beams = BeamSearchParams(beam_width=3, max_tokens=8)
    ours, theirs = (llm.beam_search(PROMPTS[2], beams)[0].sequences for llm in (four, alone))
    assert [beam.tokens for beam in ours] == [beam.tokens for beam in theirs]


def test_the_plan_is_what_each_device_holds(alone, four):
    buffers = four._engine.runner.executor.buffers
    claims, pages = four.memory_plan.claims, "KV pages (12 of 16 tokens)"
    for device in range(4):
        weights, kv = (
            sum(array.addressable_shards[device].data.nbytes for array in arrays)
            for arrays in (buffers["weights"], jax.tree.leaves([buffers["kv"], buffers["history"]]))
        )
        assert (claims["weights"], claims[pages]) == (weights, kv)
    assert claims["weights"] < 0.3 * alone.memory_plan.claims["weights"]
    assert claims[pages] < 0.51 * alone.memory_plan.claims[pages]


@pytest.mark.parametrize("in_host_memory", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_sleep_and_new_weights(four, old, new, monkeypatch, in_host_memory):
    monkeypatch.setattr(four._engine.store, "in_host_memory", in_host_memory)
    four.sleep(2)
    four.wake_up()
    four.load_weights(new)
    four.sleep(1)
    four.wake_up()
    assert_matches_transformers(new, generate(four, PROMPTS[2])[0])
    np.testing.assert_equal(four.get_weights(), load_file(new / "model.safetensors"))
    four.load_weights(old)


def test_orbax_saved_at_one_size_loads_at_another(four, old, tmp_path):
    four.save_checkpoint(tmp_path / "saved")
    with LLM(tmp_path / "saved", devices="cpu", tensor_parallel_size=2, **SMALL) as two:
        assert_matches_transformers(old, generate(two, PROMPTS[2])[0])


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(tensor_parallel_size=2), "9 attention heads.*use one of 1, 3$"),
        (dict(tensor_parallel_size=3, devices=[0, 1]), "as many GPUs as tensor_parallel_size=3"),
    ],
)
def test_a_size_that_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LLM(SMOL, **options)


def test_too_few_devices_are_refused(tmp_path):
    folder = make_checkpoint(tmp_path, num_attention_heads=8)
    with pytest.raises(ValueError, match="tensor_parallel_size=8 needs as many devices"):
        LLM(folder, devices="cpu", tensor_parallel_size=8)
