"""Programs in the shapes that vLLM's users write, with only the import changed."""

import asyncio
import dataclasses
import json
import pickle
import shutil
import threading

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    BeamSearchParams,
    EngineArgs,
    EngineError,
    FlexibleArgumentParser,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
    progress,
)
from jaxserve.cli import main
from jaxserve.config import EngineConfig
from jaxserve.models.weights.checkpoint import Checkpoint
from tests.engines import ROOMY, assert_matches_transformers, id_prompt
from tests.tiny import edit_json, make_checkpoint, reference_logprobs, reference_model

OPTIONS = dict(ROOMY, device="cpu")
SCORED = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=1, prompt_logprobs=1, seed=0)


def greedy(tokens, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("trained"), seed=1)


def weights(folder):
    return load_file(folder / "model.safetensors")


# Building


def test_engine_arguments_from_a_command_line_and_a_loop_of_steps(tiny_checkpoint):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--task")
    parser.set_defaults(model=str(tiny_checkpoint), **OPTIONS)
    line = "--max_model_len=1K -tp 1 --enforce-eager --kv-cache-dtype auto --task sums"
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(line.split())))

    prompts = ["Hello", id_prompt(40), id_prompt(5)["prompt_token_ids"]]
    finished = []
    while prompts or engine.has_unfinished_requests():
        if prompts:
            engine.add_request(str(len(prompts)), prompts.pop(), SCORED, priority=0)
        finished += [output for output in engine.step() if output.finished]
    assert sorted(output.request_id for output in finished) == ["1", "2", "3"]
    for output in finished:
        assert_matches_transformers(tiny_checkpoint, output)
    assert engine.max_model_len == 1024
    engine.shutdown()
    with pytest.raises(EngineError, match="closed"):
        engine.add_request("late", "Hello", SCORED)


def test_every_way_to_pass_the_arguments_gives_one_config():
    expected = EngineConfig("m", devices=[1], max_model_len=32_000, seed=3)
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model=m", "--device=cuda:1", "--max-model-len=32k", "--seed=3"])
    built = EngineArgs(model="m", device="cuda:1", max_model_len=32_000)
    built.seed = 3
    replaced = dataclasses.replace(built, enforce_eager=True)
    for options in (vars(parsed), dataclasses.asdict(built), vars(replaced)):
        assert EngineConfig.from_options(**options) == expected


def test_values_that_ask_for_nothing_are_accepted():
    neutral = dict(
        quantization=None,
        enable_lora=False,
        max_lora_rank=16,
        pipeline_parallel_size=1,
        data_parallel_size=1,
        tokenizer_mode="auto",
        model_impl="vllm",
        enable_chunked_prefill=True,
        kv_cache_dtype="auto",
        load_format="safetensors",
        distributed_executor_backend="mp",
        max_model_len=-1,
        max_num_batched_tokens=32768,
        hf_token=True,
    )
    nones = dict.fromkeys(list(EngineConfig.__annotations__)[1:])
    for options in (neutral, nones):
        assert EngineConfig.from_options("m", **options) == EngineConfig("m")


def test_all_refusals_are_named_at_once_with_their_counterparts(tiny_llm):
    options = dict(pipeline_parallel_size=2, max_modle_len=1, dtype="int8", block_size=7)
    for build in (LLM, AsyncLLM, EngineArgs):
        with pytest.raises(ValueError) as refusal:
            build("m", **options)
        wanted = ["use tensor_parallel_size", "mean max_model_len", "dtype must", "block_size must"]
        lines = str(refusal.value).splitlines()
        assert all(words in line for words, line in zip(wanted, lines, strict=True))
    with pytest.raises(TypeError, match=r"use structured_outputs\n.*mean temperature"):
        SamplingParams(guided_decoding="a", temprature=0, best_of=None)
    with pytest.raises(ValueError, match=r"priority=\[1\].*\ntokenization_kwargs: padding"):
        tiny_llm.generate("a", priority=[1], tokenization_kwargs={"padding": True})


def test_a_ported_serve_command_keeps_its_meaning_and_its_key(monkeypatch):
    served = []
    monkeypatch.setattr("jaxserve.server.process.serve", lambda *given: served.extend(given))
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    monkeypatch.delenv("JAXSERVE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    line = (
        "serve --served_model_name a b --model m -tp 2 --max-model-len 1.5k --trust-remote-code "
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "
        "--disable-log-stats --generation-config vllm -pp 1"
    )
    main(line.split())
    _, _, settings, options = served
    assert (settings.api_key, settings.model_names) == ("secret", ("a", "b"))
    assert not settings.log_stats
    expected = dict(tensor_parallel_size=2, max_model_len=1500, reasoning_parser="qwen3")
    assert EngineConfig.from_options(**options) == EngineConfig("m", **expected)
    with pytest.raises(SystemExit, match="quantization must be one of fp8, not 'awq'"):
        main(["plan", "m", "--quantization", "awq"])


def test_the_hubs_options_reach_every_download(tiny_checkpoint, tmp_path, monkeypatch):
    snapshots = tmp_path / "models--some--model" / "snapshots"
    commits = {None: "a" * 40, "a" * 40: "a" * 40, "v2": "b" * 40}
    calls = []

    def download(name, revision, cache_dir, token, allow_patterns, **_):
        calls.append((name, cache_dir, token))
        folder = snapshots / commits[revision]
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in tiny_checkpoint.glob(pattern):
                shutil.copy(file, folder)
        if revision == "v2":
            edit_json(folder / "tokenizer_config.json", chat_template="second")
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub = dict(download_dir=tmp_path, hf_token="secret", tokenizer_revision="v2")
    with LLM("some/model", **hub, **OPTIONS) as llm:
        assert llm.get_tokenizer().chat_template == "second"
        assert "secret" not in repr(llm.engine_config) + repr(EngineArgs("m", **hub))
    assert calls == [("some/model", str(tmp_path), "secret")] * 3


def test_hf_overrides_are_as_an_edit_of_the_config(tiny_checkpoint, tmp_path):
    edited = shutil.copytree(tiny_checkpoint, tmp_path / "edited")
    yarn = dict(rope_type="yarn", factor=2.0)
    for saved, overrides, rope in [
        (500.0, dict(rope_scaling=yarn), yarn | {"rope_theta": 500.0}),
        (500.0, dict(rope_theta=70.0), dict(rope_theta=70.0)),
        (500.0, dict(rope_parameters=yarn), yarn | {"rope_theta": 500.0}),
    ]:
        edit_json(edited / "config.json", rope_parameters=dict(rope_theta=saved))
        config = EngineConfig.from_options(edited, revision="main", hf_overrides=overrides)
        found = Checkpoint.of(config)
        written = found.settings()["config.json"]
        edit_json(edited / "config.json", rope_parameters=rope)
        assert found.config == Checkpoint.open(edited).config
        (tmp_path / "config.json").write_bytes(written)
        assert found.config == Checkpoint.open(tmp_path).config
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"vocab_size": 8}}))
    with pytest.raises(ValueError, match="vocab_size in text_config"):
        Checkpoint.open(tmp_path, overrides={"vocab_size": 9})


def test_a_trainer_loads_weights_through_the_executor(tiny_checkpoint, trained):
    llm = LLM(model=tiny_checkpoint, enable_prefix_caching=True, **OPTIONS)
    llm.generate(id_prompt(40), SCORED, use_tqdm=False)
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    model.load_weights(reference_model(trained).state_dict().items())
    outputs = llm.generate([id_prompt(40)], sampling_params=SCORED, lora_request=None)
    assert_matches_transformers(trained, outputs[0])
    llm.sleep(level=1)
    assert (llm.wake_up(tags=["weights"]), llm.wake_up()) == (False, True)
    assert llm.reset_prefix_cache() is True
    llm.reset_mm_cache()
    llm.llm_engine.reset_encoder_cache()
    llm.shutdown()


# Requests and results


def test_params_take_none_and_can_be_cloned(tiny_llm):
    params = SamplingParams(top_k=None, temperature=None, n=None, seed=0, stop=["zz"])
    clone = params.clone()
    clone.stop.clear()
    assert params.stop == ["zz"]
    plain = SamplingParams(seed=0, spaces_between_special_tokens=False)
    first, second = tiny_llm.generate(["Hello"] * 2, [clone, plain], priority=[0, 0])
    assert first.outputs == second.outputs


def test_truncation_keeps_the_end_of_a_prompt(tiny_llm):
    ids = id_prompt(1100)["prompt_token_ids"]
    (cut,) = tiny_llm.generate(ids, greedy(2, truncate_prompt_tokens=7))
    (short,) = tiny_llm.generate(ids[-7:], greedy(2))
    assert (cut.prompt_token_ids, cut.outputs) == (ids[-7:], short.outputs)
    (longest,) = tiny_llm._engine.prepare([ids], [greedy(1, truncate_prompt_tokens=-1)])
    assert longest.prompt.tokens.tolist() == ids[-1024:]
    messages = [{"role": "user", "content": "word " * 20_000}]
    (chat,) = tiny_llm.chat(messages, greedy(1), tokenization_kwargs={"truncate_prompt_tokens": 5})
    assert chat.prompt_token_ids == tiny_llm.codec.encode(chat.prompt)[-5:]


def test_logprobs_add_like_lists_and_keep_edits(tiny_llm):
    (output,) = tiny_llm.generate(id_prompt(3), SCORED)
    logprobs = output.outputs[0].logprobs
    assert output.prompt_logprobs + logprobs == [*output.prompt_logprobs, *logprobs]
    assert [None] + logprobs == [None, *logprobs]  # noqa: RUF005
    for entry in logprobs[1:]:
        for token, score in entry.items():
            entry[token] = score.logprob
    logprobs[0] = None
    token = output.outputs[0].token_ids[-1]
    assert logprobs[-1][token] == logprobs.values[-1] and logprobs[0] is None
    assert pickle.loads(pickle.dumps(logprobs[::2])) == list(logprobs)[::2]
    logprobs[-2:] = [None, {}]
    assert list(logprobs)[-2:] == [None, {}]
    with pytest.raises(ValueError, match="cannot change their length"):
        logprobs[:2] = []


def test_beams_have_the_logprobs_of_their_tokens(tiny_llm, tiny_checkpoint):
    (output,) = tiny_llm.beam_search([id_prompt(5)], BeamSearchParams(beam_width=3, max_tokens=6))
    for beam in pickle.loads(pickle.dumps(output)).sequences:
        rows = reference_logprobs(tiny_checkpoint, beam.tokens)[4:-1]
        for token, entry, row in zip(beam.tokens[5:], beam.logprobs, rows, strict=True):
            assert entry[token].logprob == pytest.approx(row[token], abs=1e-3)


def test_metrics_tell_a_requests_story(tight_llm):
    outputs = tight_llm.generate([id_prompt(30, seed) for seed in range(3)], greedy(40, n=2))
    for metrics in (output.metrics for output in outputs):
        times = [metrics.queued_ts, metrics.scheduled_ts, metrics.first_token_ts]
        assert 0 < times[0] <= times[1] <= times[2] <= metrics.last_token_ts
        assert metrics.num_generation_tokens == 80
    assert sum(output.metrics.num_preemptions for output in outputs) > 0


# Watching


def test_the_bar_moves_before_any_prompt_ends(tiny_llm, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    tiny_llm.generate("Hello", greedy(10))
    frames = capsys.readouterr().err.split("\r")
    assert any(" 50%" in frame and "0/1 prompts, 5 tokens" in frame for frame in frames)
    assert "100%" in frames[-1] and "1/1 prompts" in frames[-1] and "tokens/s" in frames[-1]


def test_stats_answers_another_thread_in_the_middle_of_a_call(tiny_llm):
    seen = []

    def ask(tokens, logits):
        watcher = threading.Thread(target=lambda: seen.append(tiny_llm.stats().running))
        watcher.start()
        watcher.join(60)
        return logits

    tiny_llm.generate("Hello", greedy(1, logits_processors=[ask]))
    assert seen == [1]


# Streaming, pausing and updating


@pytest.fixture(scope="module")
def _engine(tiny_checkpoint):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_checkpoint, **OPTIONS))
    yield engine
    engine.shutdown()


@pytest.fixture
def engine(_engine, tiny_checkpoint):
    yield _engine
    asyncio.run(_engine.resume_generation())
    asyncio.run(_engine.load_weights(weights(tiny_checkpoint)))
    assert asyncio.run(_engine.stats()).pages_in_use == 0


async def last(outputs):
    return [output async for output in outputs][-1]


async def under_way(engine, prompt, tokens, *calls):
    """Starts a request, and has the calls reach the engine while it draws its fifth token."""
    reached = threading.Event()
    sent = threading.Event()

    def hold(drawn, logits):
        if len(drawn) == 4:
            reached.set()
            sent.wait(60)
        return logits

    params = greedy(tokens, logits_processors=[hold])
    request = asyncio.ensure_future(last(engine.generate(prompt, params, request_id="first")))
    await asyncio.to_thread(reached.wait, 60)
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.sleep(0)
    sent.set()
    return request, *tasks


def test_async_streaming(engine, tiny_llm):
    async def stream():
        params = greedy(12, output_kind=RequestOutputKind.DELTA)
        outputs = engine.generate(request_id="a", prompt="Hello", sampling_params=params)
        return "".join([output.outputs[0].text async for output in outputs])

    assert asyncio.run(stream()) == tiny_llm.generate("Hello", greedy(12))[0].outputs[0].text


def logprobs_across_an_update(old, new, tokens, kept):
    """transformers' logprobs under `new`, on the keys and values of `old` for `kept` tokens."""
    import torch

    ids = torch.tensor([tokens])
    with torch.no_grad():
        cache = reference_model(old)(ids[:, :kept]).past_key_values if kept else None
        logits = reference_model(new)(ids[:, kept:], past_key_values=cache).logits[0]
    return logits.log_softmax(-1).numpy()


@pytest.mark.parametrize("clear_cache", [True, False])
def test_pause_update_and_resume(engine, tiny_checkpoint, trained, clear_cache):
    async def program():
        pause = engine.pause_generation(mode="keep", clear_cache=clear_cache)
        request, paused = await under_way(engine, id_prompt(40), 30, pause)
        await paused
        version = await engine.load_weights(weights(trained))
        await engine.resume_generation()
        output = await request
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        return version, output, await last(engine.generate(tokens, greedy(1), "later"))

    version, output, later = asyncio.run(program())
    (sample,) = output.outputs
    assert sample.weight_versions == [(version - 1, 0, 5), (version, 5, 30)]
    assert output.metrics.num_preemptions == clear_cache
    tokens = later.prompt_token_ids
    before = reference_logprobs(tiny_checkpoint, tokens)[39:44]
    after = logprobs_across_an_update(tiny_checkpoint, trained, tokens, 0 if clear_cache else 44)
    expected = np.concatenate([before, after[-26:-1]])[np.arange(30), sample.token_ids]
    np.testing.assert_allclose(sample.logprobs.values, expected, atol=1e-3)

    assert later.num_cached_tokens == (64 if clear_cache else 0)
    best = reference_logprobs(trained, tokens)[-1].max()
    assert later.outputs[0].cumulative_logprob == pytest.approx(best, abs=1e-3)


def test_a_pause_can_wait_for_running_requests_and_holds_new_ones(engine, trained):
    async def program():
        first, pause = await under_way(engine, "a", 200, engine.pause_generation("wait"))
        with await engine.submit(["b"], greedy(3, output_kind=2)) as second:
            await pause
            assert await engine.is_paused()
            stats = await engine.stats()
            assert (stats.running, stats.waiting) == (0, 1)
            version = await engine.load_weights(weights(trained))
            await engine.resume_generation()
            return version, await first, (await anext(second))[1]

    version, first, second = asyncio.run(program())
    assert first.outputs[0].weight_versions == [(version - 1, 0, 200)]
    assert second.outputs[0].weight_versions == [(version, 0, 3)]


def test_a_wait_that_is_cut_short_says_so(engine):
    async def program():
        calls = [engine.pause_generation("wait"), engine.resume_generation()]
        request, waiting, resumed = await under_way(engine, "a", 9, *calls)
        await resumed
        with pytest.raises(EngineError, match="before its requests had ended"):
            await waiting
        assert (await request).outputs[0].finish_reason == "length"

    asyncio.run(program())
