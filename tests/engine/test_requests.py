"""However a request ends or is refused, nothing of it stays and the engine goes on."""

import gc
import signal
import threading

import jax
import numpy as np
import pytest

from jaxserve import LLM, BeamSearchParams, EngineDeadError, SamplingParams
from jaxserve.core import commit
from jaxserve.core.pages import PagePool
from jaxserve.core.request import Request, Sequence
from jaxserve.engine.engine import Engine
from tests.engines import TIGHT, assert_clean, id_prompt
from tests.tiny import VOCAB_SIZE

PROMPT, GREEDY = id_prompt(40), SamplingParams(temperature=0, max_tokens=8)


def answer(llm):
    return llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids


def live_objects():
    gc.collect()
    return sum(type(thing) in (Request, Sequence) for thing in gc.get_objects())


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_groups_and_beams_leave_no_objects_and_no_arrays(tight_llm):
    def work(calls):
        for call in range(calls):
            params = SamplingParams(n=4, max_tokens=2, bad_words=["<|im_start|>"], logprobs=1)
            tight_llm.generate(id_prompt(5, call), params, use_tqdm=False)
            tight_llm.beam_search(id_prompt(5, call), BeamSearchParams(3, 2))
        return live_objects(), device_bytes()

    assert work(2) == work(150)


@pytest.mark.parametrize(
    "params",
    [SamplingParams(n=4, seed=0, logit_bias={2: 7}, prompt_logprobs=1), BeamSearchParams(3, 8)],
    ids=["samples", "beams"],
)
def test_an_abort_at_any_step_stops_the_work_and_frees_the_pages(tight_llm, params):
    engine, expected = tight_llm._engine, answer(tight_llm)
    for steps in range(10):
        tight_llm.reset_prefix_cache()
        (request,) = engine.prepare([PROMPT], [params])
        engine.add([request])
        for _ in range(steps):
            engine.step()
        engine.abort(request)
        engine.abort(request)
        assert_clean(tight_llm)
        before = tight_llm.stats()
        assert engine.step() == [] and not engine.busy and tight_llm.stats() == before
        assert answer(tight_llm) == expected


def test_threads_may_share_an_engine(tight_llm):
    def search():
        (output,) = tight_llm.beam_search(PROMPT, BeamSearchParams(3, 4))
        found.append([beam.tokens for beam in output.sequences])

    found = []
    threads = [threading.Thread(target=lambda: [search() for _ in range(8)]) for _ in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == found[:1] * 40


@pytest.mark.parametrize("program", ["forward", "copy", "sample"])
def test_a_step_that_fails_after_donating_is_raised_and_survived(tight_llm, monkeypatch, program):
    expected, programs = answer(tight_llm), tight_llm._engine.runner.executor
    run = programs.run

    def run_and_lose_the_pages(name, *arguments):
        if name == program:
            programs.buffers["kv"][0][0].delete()
            raise RuntimeError("the device failed")
        return run(name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the device failed"):
        patch.setattr(programs, "run", run_and_lose_the_pages)
        tight_llm.generate([PROMPT, id_prompt(9)], SamplingParams(n=4))
    assert_clean(tight_llm)
    (again,) = tight_llm.generate(PROMPT, GREEDY)
    assert (again.num_cached_tokens, again.outputs[0].token_ids) == (0, expected)


def test_an_engine_that_cannot_be_rebuilt_says_so(tiny_checkpoint, monkeypatch):
    llm = LLM(tiny_checkpoint, devices="cpu", **TIGHT)
    monkeypatch.setattr(llm._engine.runner.launcher, "forward", lambda *_: 1 / 0)
    monkeypatch.setattr(llm._engine.runner, "allocate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        answer(llm)
    with pytest.raises(EngineDeadError):
        answer(llm)


@pytest.mark.parametrize(
    "owner, method",
    [(PagePool, "_take"), (commit, "_append_token"), (Engine, "output")],
    ids=["while planning", "while committing", "between steps"],
)
def test_ctrl_c_leaves_a_clean_engine(tight_llm, monkeypatch, owner, method):
    expected, original = answer(tight_llm), getattr(owner, method)

    def interrupted(*arguments):
        original(*arguments)
        signal.default_int_handler(signal.SIGINT, None)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, interrupted)
        tight_llm.generate([PROMPT, id_prompt(9)], [GREEDY, SamplingParams(n=9, max_tokens=60)])
    assert_clean(tight_llm)
    assert answer(tight_llm) == expected


def test_a_closed_engine_holds_nothing_and_refuses_work(tiny_checkpoint):
    gc.collect()
    before = device_bytes()
    with LLM(tiny_checkpoint, devices="cpu", **TIGHT) as llm:
        assert device_bytes() > before
    llm.close()
    assert device_bytes() == before
    with pytest.raises(EngineDeadError):
        answer(llm)


@pytest.mark.parametrize("bad", [-1, VOCAB_SIZE, 2**40])
def test_an_id_out_of_range_refuses_the_whole_call(tight_llm, bad):
    def call(token, field):
        if field == "prompt_token_ids":
            return tight_llm.generate([PROMPT, {field: [token]}], GREEDY)
        value = {token: 1} if field == "logit_bias" else [token, 9]
        params = SamplingParams(min_tokens=1, max_tokens=1, **{field: value})
        return tight_llm.generate([PROMPT] * 2, [GREEDY, params])

    for field in ("prompt_token_ids", "logit_bias", "allowed_token_ids", "stop_token_ids"):
        with pytest.raises(ValueError, match=field):
            call(bad, field)
        assert_clean(tight_llm)
        assert call(VOCAB_SIZE - 1, field)[1].outputs[0].token_ids


@pytest.mark.parametrize(
    "prompt, params, named",
    [
        ("", GREEDY, "empty"),
        ({"prompt_token_ids": []}, GREEDY, "empty"),
        ({"text": "a"}, GREEDY, "'text'"),
        ([1.5, 2], GREEDY, "prompt 0: a prompt must be"),
        (None, GREEDY, "prompts"),
        (id_prompt(129), GREEDY, "129 tokens, more than max_model_len=128"),
        ({"prompt": "a", "multi_modal_data": {"image": np.zeros((9, 9, 3))}}, GREEDY, "only text"),
        (["a", "b"], [GREEDY], "2 prompts but 1"),
        ("a", {"n": 1}, "SamplingParams"),
        ("a", BeamSearchParams(2, 2), "beam_search"),
        ("a", SamplingParams(logprobs=21), "logprobs"),
        ("a", SamplingParams(prompt_logprobs=10**6), "prompt_logprobs"),
        ("a", SamplingParams(n=10**6), "n must"),
        ("a", SamplingParams(seed=2**70), "seed"),
        ("a", SamplingParams(temperature=float("nan")), "temperature"),
        (id_prompt(120), SamplingParams(min_tokens=9), "min_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(tight_llm, prompt, params, named):
    with pytest.raises(ValueError, match=named):
        tight_llm.generate(prompt, params)


def test_no_prompts_give_no_outputs(tight_llm):
    assert tight_llm.generate([], GREEDY) == []


def test_every_slot_of_the_pool_can_be_used(borrow, tiny_checkpoint, tiny_llm):
    llm = borrow(tiny_checkpoint, **TIGHT | dict(max_model_len=None))
    assert llm.max_model_len == 192
    params = SamplingParams(n=2, temperature=0, logprobs=0)
    for length in (191, 192):
        (found,), (expected,) = (e.generate(id_prompt(length), params) for e in (llm, tiny_llm))
        for sample in found.outputs:
            assert sample.token_ids == expected.outputs[0].token_ids[:1]
    with pytest.raises(ValueError, match="193 tokens"):
        llm.generate(id_prompt(193), params)


def test_outputs_keep_the_order_and_the_form_of_the_inputs(tight_llm, capsys):
    prompts = ["Hello world", {"prompt": "one, two"}, {"prompt_token_ids": np.array([9, 8])}]
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1, 4)]
    outputs = tight_llm.generate(prompts, params)
    assert "3/3" in capsys.readouterr().err
    assert [output.prompt for output in outputs] == ["Hello world", "one, two", None]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [9, 1, 4]
    assert outputs[2].prompt_token_ids == [9, 8] and all(output.finished for output in outputs)
    assert len({output.request_id for output in outputs}) == 3
    tight_llm.generate(prompts, params, use_tqdm=False)
    assert capsys.readouterr().err == ""
