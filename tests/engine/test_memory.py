"""The memory plan counts everything, and the list of programs is closed."""

import math
import shutil
from types import SimpleNamespace

import jax
import jax.monitoring
import numpy as np
import pytest

from jaxserve import LLM, BeamSearchParams, SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.memory import GIB, RESERVE, Planner
from jaxserve.runtime.runner import Runner
from tests.engine.test_scheduling import PARAMS, PROMPTS
from tests.engines import TIGHT, id_prompt
from tests.tiny import edit_json

SEVEN_B = dict(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    head_dim=128,
    max_position_embeddings=32768,
)


@pytest.fixture
def planned(tiny_checkpoint, tmp_path):
    """A runner that has planned its memory, and loaded nothing."""

    def plan(shape, **options):
        shutil.copy(tiny_checkpoint / "config.json", tmp_path)
        edit_json(tmp_path / "config.json", **shape)
        config = EngineConfig.from_options(tmp_path, devices="cpu", **options)
        return Runner(config, Checkpoint.open(tmp_path))

    return plan


def size(shapes):
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def test_the_pages_are_written_in_place(planned):
    programs = planned({}, **TIGHT | dict(num_gpu_blocks_override=20_000)).executor
    for key in [("forward", 16), ("copy", 16)]:
        assert programs.compiled(key).memory_analysis().alias_size_in_bytes > size(
            programs.shapes["kv"]
        )
        assert programs.workspace(key) < size(programs.shapes["kv"][0]) / 10


def test_scoring_holds_the_logits_of_one_chunk(planned):
    runner = planned(dict(vocab_size=50_000), max_num_batched_tokens=4096, max_model_len=128)
    geometry, rows = runner.geometry, runner.geometry.score_buckets[-1]
    chunk = geometry.score_chunk * 50_000 * 4
    assert geometry.score_chunk < rows < 4096
    assert chunk <= runner.executor.workspace(("score_top20", rows)) < 3.2 * chunk


def test_logits_for_python_processors_count_as_workspace_and_only_once(planned):
    runner = planned(dict(vocab_size=50_000), max_num_seqs=64, max_model_len=128)
    logits = 64 * 50_000 * 4
    assert runner.executor.workspace(("draw", 64)) >= 2 * logits
    assert runner.planner.plan.claims["logits and other inputs"] < logits / 10


def test_the_plan_counts_what_the_engine_holds(tiny_checkpoint):
    options = dict(kv_cache_memory_bytes=10**6, block_size=16, max_model_len=128)
    with LLM(tiny_checkpoint, devices="cpu", **options) as llm:
        claims, buffers = llm.memory_plan.claims, llm._engine.runner.executor.buffers
        pages = size([buffers["kv"], buffers["history"]])
        assert llm.stats().pages_total == 121 and 10**6 * 0.99 < pages <= 10**6
        assert claims["KV pages (121 of 16 tokens)"] == pages
        assert claims["weights"] == size(buffers["weights"])
        assert claims["weights"] + pages + claims["step buffers"] == size(buffers)
        assert all(name in str(llm.memory_plan) for name in [*claims, "total"])


@pytest.fixture
def on_a_card(planned, monkeypatch):
    """Plans a 7B model for an 80 GiB card, on which the programs turn out to need `workspace`."""

    def plan(free=79 * GIB, workspace=GIB, shape=SEVEN_B, **options):
        monkeypatch.setattr(Executor, "workspace", lambda *_: workspace)
        monkeypatch.setattr(Executor, "start_compiling", lambda _: None)
        runner = planned(shape, dtype="bfloat16", **options)
        card = SimpleNamespace(memory=lambda: (free, 80 * GIB), available=lambda: free)
        planner = Planner(runner.config, runner.planner._wanted, runner.planner._build, card)
        planner.confirm()
        return planner

    return plan


@pytest.mark.parametrize("share", [0.4, 0.9])
@pytest.mark.parametrize("workspace", [GIB // 100, 9 * GIB])
def test_the_pages_fill_the_ceiling_and_never_pass_it(on_a_card, share, workspace):
    planner = on_a_card(gpu_memory_utilization=share, workspace=workspace)
    plan = planner.plan
    assert (
        plan.ceiling == int(share * 80 * GIB) and 0.93 * plan.ceiling < plan.total <= plan.ceiling
    )
    assert size(planner.executor.shapes) + workspace + RESERVE <= plan.total
    assert plan.claims["weights"] == pytest.approx(7.6e9 * 2, rel=0.01)


def test_sliding_windows_leave_room_for_more_tokens(on_a_card):
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * 4
    windows = dict(use_sliding_window=True, sliding_window=1024, layer_types=kinds)
    qwen = SEVEN_B | dict(model_type="qwen2", architectures=["Qwen2ForCausalLM"])
    shape = qwen | dict(num_hidden_layers=24)
    whole, framed = on_a_card(shape=shape), on_a_card(shape=shape | windows)
    assert framed.plan.pages > 3 * whole.plan.pages
    assert size(framed.executor.shapes) + GIB + RESERVE <= framed.plan.total <= framed.plan.ceiling
    # Where the running sequences' windows could fill the pool, frames would gain nothing.
    crowded = on_a_card(shape=shape | windows, gpu_memory_utilization=0.3).geometry
    assert crowded.frames == 0 and crowded.pages < crowded.least_frames


def test_what_else_is_on_the_card_does_not_change_our_share(on_a_card):
    pages = {on_a_card(free * GIB, gpu_memory_utilization=0.4).plan.pages for free in (79, 35)}
    assert len(pages) == 1


def test_max_model_len_shrinks_to_the_pages_only_if_it_was_not_given(on_a_card, caplog):
    geometry = on_a_card(gpu_memory_utilization=0.235).geometry
    assert geometry.max_model_len == geometry.pages * geometry.page_size < 32768
    assert "max_model_len" in caplog.text
    with pytest.raises(ValueError, match="fewer than max_model_len=32768"):
        on_a_card(gpu_memory_utilization=0.235, max_model_len=32768)


@pytest.mark.parametrize(
    "options, named",
    [
        (dict(gpu_memory_utilization=0.15), "does not fit in gpu_memory_utilization=0.15"),
        (dict(gpu_memory_utilization=0.4, workspace=20 * GIB), "does not fit"),
        (dict(gpu_memory_utilization=0.4, kv_cache_memory_bytes=30 * GIB), "does not fit"),
        (dict(free=40 * GIB), r"Only 40\.0 GiB of the card is free"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_table(on_a_card, options, named):
    with pytest.raises(ValueError, match=rf"(?s){named}.*weights .*KV pages.*total.*ceiling"):
        on_a_card(**options)


def test_nothing_compiles_after_warm_up(tight_llm):
    def listen(event, _, **__):
        if event.startswith("/jax/core/compile"):
            events.append(event)

    tight_llm._engine.runner.executor.warm_up()
    events, before = [], tight_llm.stats().compilations
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        tight_llm.generate(PROMPTS, PARAMS)
        tight_llm.generate(id_prompt(128), SamplingParams(n=17, top_p=0.5, prompt_logprobs=20))
        tight_llm.beam_search(PROMPTS, BeamSearchParams(3, 3, bad_words=["XX"]))
        assert events == [] and tight_llm.stats().compilations == before
        jax.jit(lambda x: x + 1)(np.ones(3))
        assert events, "the listener would not have noticed"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
