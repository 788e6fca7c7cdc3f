"""Tiny Qwen2-VL and Qwen2.5-VL through the whole engine, against transformers."""

import base64
import gc
import io
import json
import subprocess
import sys
import weakref

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, BeamSearchParams, SamplingParams
from jaxserve.cli import main
from jaxserve.models.weights.checkpoint import Checkpoint
from tests.models import dense
from tests.tiny import edit_json, make_checkpoint
from tests.vision.reference import END, IMAGE, PAD, START, VIDEO, noise, prompt_with, qwen_logprobs

# 50 and 10 tokens. The first has whole windows, and short ones at two edges.
IMAGES = [noise(290, 140), noise(56, 140)]
FRAMES = [noise(140, 84, seed) for seed in range(5)]
TEN = SamplingParams(max_tokens=10, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
# Steps of 16 tokens put chunk edges inside every image, and three prompts do not fit the pages.
TIGHT = dict(
    block_size=16, num_gpu_blocks_override=12, max_model_len=160, max_num_batched_tokens=16
)


@pytest.fixture(scope="module", params=["qwen2_vl", "qwen2_5_vl"])
def folder(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def shared_llm(folder):
    with LLM(folder, devices="cpu", **TIGHT) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    yield shared_llm
    assert shared_llm.stats().pages_in_use == 0


@pytest.fixture
def encoded(llm, monkeypatch):
    """The bucket of each call of the tower."""
    programs, sizes = llm._engine.runner.executor, []

    def run(name, size, *inputs, run=programs.run):
        sizes.extend([size] * (name == "tower"))
        return run(name, size, *inputs)

    monkeypatch.setattr(programs, "run", run)
    return sizes


def request(image=(), video=(), **options):
    tokens = prompt_with(
        *[IMAGE] * len(image[:1]), *[VIDEO] * len(video), *[IMAGE] * len(image[1:])
    )
    data = dict(image=list(image), video=list(video))
    return dict(prompt_token_ids=tokens, multi_modal_data=data, mm_processor_kwargs=options)


def reference(folder, prompt, continuation):
    """The expanded prompt, and transformers' logprob of every token after the first."""
    pictures = prompt["multi_modal_data"] | prompt.get("mm_processor_kwargs", {})
    expanded, table = qwen_logprobs(folder, prompt["prompt_token_ids"], continuation, **pictures)
    tokens = [*expanded, *continuation][1:]
    return expanded, table[np.arange(len(tokens)), tokens]


def chosen(logprobs, tokens):
    return [entry[token].logprob for entry, token in zip(logprobs, tokens, strict=True)]


def assert_matches_transformers(folder, prompt, output):
    for sample in output.outputs:
        expanded, expected = reference(folder, prompt, sample.token_ids)
        assert output.prompt_token_ids == expanded
        ours = chosen(sample.logprobs, sample.token_ids)
        if output.prompt_logprobs is not None:
            ours = chosen(list(output.prompt_logprobs)[1:], expanded[1:]) + ours
        np.testing.assert_allclose(ours, expected[-len(ours) :], atol=1e-3)


def generate(llm, prompts, params=TEN):
    return llm.generate(prompts, params, use_tqdm=False)


@pytest.mark.parametrize(
    "prompt",
    [request(IMAGES), request(IMAGES, [FRAMES]), request(video=[FRAMES], fps=0.7), request()],
    ids=["images", "images and video", "slow video", "text"],
)
def test_logprobs_match_in_chunks_and_from_the_cache(llm, folder, prompt):
    (cold,), (warm,) = generate(llm, prompt), generate(llm, prompt)
    assert cold.num_cached_tokens == 0
    assert warm.num_cached_tokens >= len(warm.prompt_token_ids) - 17
    for output in (cold, warm):
        assert len(output.outputs[0].token_ids) == 10
        assert_matches_transformers(folder, prompt, output)


def test_logprobs_match_under_preemption(llm, folder):
    prompts = [request([noise(168, 140, seed), IMAGES[1]]) for seed in range(4)]
    params = SamplingParams(
        n=2, max_tokens=40, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=0
    )
    before = llm.stats().preemptions
    for prompt, output in zip(prompts, generate(llm, prompts, params), strict=True):
        assert_matches_transformers(folder, prompt, output)
    assert llm.stats().preemptions > before


def test_the_caches_tell_images_apart_by_content_and_grid(llm, folder):
    pixels = noise(224, 112).tobytes()
    prompts = [
        *(request([Image.new("RGB", (224, 112), colour)]) for colour in ("red", "blue")),
        *(request([Image.frombytes("RGB", size, pixels)]) for size in ((224, 112), (112, 224))),
        request([noise(224, 112)], max_pixels=20 * 784),
    ]
    for prompt in prompts:
        (output,) = generate(llm, prompt)
        assert output.num_cached_tokens == 0
        assert_matches_transformers(folder, prompt, output)


def test_an_image_is_encoded_once_for_all_samples_and_prompts(llm, encoded):
    prompts = [request([IMAGES[0].copy()]) for _ in range(3)]
    prompts[2]["prompt_token_ids"].insert(0, 99)  # so that no page is shared
    generate(llm, prompts, SamplingParams(n=4, max_tokens=2))
    generate(llm, prompts[0] | dict(cache_salt="another"))
    assert encoded == [64]


def test_a_step_may_touch_more_tiles_than_the_cache_holds(llm, folder, encoded, monkeypatch):
    tiles = llm._engine.runner.launcher.images.cache
    monkeypatch.setattr(tiles, "_free", tiles._free[:5])
    prompt = request([noise(56, 56, seed) for seed in (0, 1, 0, 2)])
    assert_matches_transformers(folder, prompt, *generate(llm, prompt))
    assert len(encoded) > 3


def test_fifty_sizes_compile_no_more_than_the_buckets(llm, encoded):
    sizes = [(28 * columns, 28 * rows) for columns in range(2, 12) for rows in range(2, 7)]
    params = SamplingParams(max_tokens=1)
    for length in (1, 3, 9):
        generate(llm, dict(prompt_token_ids=[40] * length), params)
    before = llm.stats().compilations
    for size in sizes:
        generate(llm, request([noise(*size)]), params)
    assert len(encoded) == 50
    assert set(encoded) <= set(buckets := llm._engine.runner.geometry.image_buckets)
    assert llm.stats().compilations - before <= len(buckets) <= 4


def test_beams_and_bad_words_see_the_image(llm, folder):
    prompt = request(IMAGES[1:])
    search = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
    (free,) = llm.beam_search(prompt, search)
    banned = next(
        t for t in free.sequences[0].tokens[-4:] if llm._engine.codec.token_text(t).isascii()
    )
    search.bad_words = [llm._engine.codec.token_text(banned)]
    (bound,) = llm.beam_search(prompt, search)
    assert not any(banned in beam.tokens[-4:] for beam in bound.sequences)
    for beam in (*free.sequences, *bound.sequences):
        expected = reference(folder, prompt, beam.tokens[-4:])[1][-4:].sum()
        assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)


def test_chat_takes_images_in_each_form_and_videos(llm, folder):
    IMAGES[1].save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [
        dict(type="image_url", image_url=dict(url=url)),
        dict(type="video", video=FRAMES[:2]),
        dict(type="text", text="one"),
        dict(type="image_pil", image_pil=IMAGES[0]),
    ]
    options = dict(max_pixels=20 * 784)
    (output,) = llm.chat([dict(role="user", content=content)], TEN, mm_processor_kwargs=options)
    prompt = request(IMAGES[::-1], [FRAMES[:2]], **options)
    prompt["prompt_token_ids"] = llm._engine.codec.encode(output.prompt)
    assert_matches_transformers(folder, prompt, output)

    content[0]["image_url"] = "cat.png"
    with pytest.raises(ValueError, match="must be a base64 data URL"):
        llm.chat([dict(role="user", content=content)])


def test_vision_tokens_are_not_sampled(llm):
    params = SamplingParams(
        n=3, allowed_token_ids=[START, END, PAD, IMAGE, VIDEO, 77], max_tokens=8
    )
    (output,) = generate(llm, request(IMAGES[1:]), params)
    assert [sample.token_ids for sample in output.outputs] == [[77] * 8] * 3
    with pytest.raises(ValueError, match="allow_vision_tokens"):
        generate(llm, request(), SamplingParams(logit_bias={IMAGE: 100}))


def test_a_sampled_placeholder_is_plain_text(tmp_path):
    # transformers fails on such a token, so it is given another with the same embedding.
    folder = make_checkpoint(tmp_path, "qwen2_5_vl")
    tensors = load_file(folder / "model.safetensors")
    (embedding,) = (tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    embedding[PAD] = embedding[IMAGE]
    save_file(tensors, folder / "model.safetensors", dict(format="pt"))

    prompts = [request([noise(112, 112, seed)]) for seed in range(4)]
    params = SamplingParams(max_tokens=50, logprobs=0, logit_bias={IMAGE: 100})
    with LLM(folder, devices="cpu", allow_vision_tokens=True, **TIGHT) as llm:
        outputs = generate(llm, prompts, params)
        assert llm.stats().preemptions > 0
    for prompt, output in zip(prompts, outputs, strict=True):
        (sample,) = output.outputs
        assert sample.token_ids == [IMAGE] * 50
        _, table = qwen_logprobs(
            folder, prompt["prompt_token_ids"], [PAD] * 49, **prompt["multi_modal_data"]
        )
        np.testing.assert_allclose(
            chosen(sample.logprobs, sample.token_ids), table[-50:, IMAGE], atol=1e-3
        )


def test_both_layouts_of_config_and_names_load_alike(folder, tmp_path):
    blueprint, leaves = dense.load(folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    (tmp_path / "config.json").write_text(json.dumps(text | config))
    scaling = dict(type="mrope", mrope_section=rope["mrope_section"])
    edit_json(tmp_path / "config.json", rope_theta=rope["rope_theta"], rope_scaling=scaling)
    assert Checkpoint.open(tmp_path).config == blueprint.config

    tensors = load_file(folder / "model.safetensors")
    for text_prefix, tower_prefix in (("model.", ""), ("model.language_model.", "model.")):
        renamed = {}
        for name, tensor in tensors.items():
            bare = name.removeprefix("model.").removeprefix("language_model.")
            prefix = {"visual": tower_prefix, "lm_head": ""}.get(bare.split(".")[0], text_prefix)
            renamed[prefix + bare] = tensor
        save_file(renamed, tmp_path / "model.safetensors")
        assert all(map(np.array_equal, dense.load(tmp_path)[1], leaves))


def test_limits_of_zero_leave_the_tower_out_of_the_plan(llm, folder):
    assert "encoded images" in str(llm.memory_plan)
    with LLM(folder, devices="cpu", limit_mm_per_prompt=dict(image=0, video=0), **TIGHT) as blind:
        assert blind.memory_plan.total < llm.memory_plan.total
        with pytest.raises(ValueError, match="limit_mm_per_prompt allows 0"):
            generate(blind, request(IMAGES))


def test_images_need_no_torch(tmp_path):
    code = f"""
import sys, numpy, jaxserve
folder = {str(make_checkpoint(tmp_path, "qwen2_vl"))!r}
llm = jaxserve.LLM(folder, skip_tokenizer_init=True, devices="cpu", **{TIGHT})
data = dict(image=numpy.zeros((56, 84, 3), "uint8"))
prompt = dict(prompt_token_ids=[{IMAGE}], multi_modal_data=data)
(output,) = llm.generate(prompt, jaxserve.SamplingParams(max_tokens=1))
print(len(output.prompt_token_ids), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "6",
        "False",
    ]


def test_a_text_model_refuses_images(tiny_llm):
    with pytest.raises(ValueError, match="takes only text"):
        generate(tiny_llm, request(IMAGES))


def test_the_benchmark_compares_images_with_text(tmp_path):
    out, folder = tmp_path / "figures", make_checkpoint(tmp_path / "model", "qwen2_vl")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TIGHT.items()] + [
        "--devices=cpu"
    ]
    only = "--only=vision_rollout,vision_rollout_text"
    main(["bench", str(folder), only, "--shrink=256", "--passes=1", f"--out={out}", *flags])
    assert [json.loads(line)["tokens"] for line in out.read_text().splitlines()] == [32 * 4 * 2] * 2


def test_pixels_are_freed_without_the_garbage_collector(llm):
    engine = llm._engine
    prompt = {
        "prompt_token_ids": [9, START, IMAGE, END, 9],
        "multi_modal_data": {"image": IMAGES[1]},
    }
    requests = engine.prepare([prompt] * 2, [SamplingParams(n=2, max_tokens=2)] * 2)
    span = weakref.ref(requests[0].prompt.images[0])
    gc.disable()
    try:
        engine.add(requests)
        while engine.busy:
            engine.step()
        assert span() is None
    finally:
        gc.enable()


def test_two_devices_continue_from_an_images_positions(folder):
    options = dict(TIGHT, max_num_seqs=1, tensor_parallel_size=2)
    with LLM(folder, devices="cpu", **options) as llm:
        params = SamplingParams(max_tokens=16, ignore_eos=True, seed=0, logprobs=0)
        (output,) = generate(llm, [request(IMAGES)], params)
    assert_matches_transformers(folder, request(IMAGES), output)
