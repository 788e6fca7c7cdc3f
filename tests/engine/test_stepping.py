"""`LLM.llm_engine`: requests that come and go between steps."""

import dataclasses
import gc
import json
import weakref

import pytest

from jaxserve import (
    LLM,
    BeamSearchParams,
    EngineAsleepError,
    EngineDeadError,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
)
from jaxserve.core.request import Request
from tests.engines import TIGHT, id_prompt, preempting

CUMULATIVE, DELTA, FINAL_ONLY = RequestOutputKind
PROMPT = id_prompt(21)


@pytest.fixture
def engine(tight_llm):
    assert isinstance(tight_llm.llm_engine, LLMEngine)
    yield tight_llm.llm_engine
    assert not tight_llm.llm_engine.has_unfinished_requests()


def exactly(tokens, kind=CUMULATIVE, **options):
    return SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0, output_kind=kind, **options)


def take_steps(engine, count):
    return [output for _ in range(count) for output in engine.step()]


def finish(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def tokens_of(deltas, request_id):
    own = [delta for delta in deltas if delta.request_id == request_id]
    return [token for delta in own for token in delta.outputs[0].token_ids]


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(stop=["e", "XY"], logit_bias={63: 6, 64: 6}),
        dict(stop=["XYX"], logit_bias={63: 8, 64: 8}, include_stop_str_in_output=True),
        dict(stop_token_ids=[63], logit_bias={63: 6}, include_stop_str_in_output=True),
        dict(detokenize=False),
    ],
    ids=["plain", "stop strings", "stop string kept", "stop token kept", "no text"],
)
def test_every_output_kind_adds_up_to_what_generate_gives(tight_llm, engine, options):
    options = dict(options, n=3, logprobs=1, prompt_logprobs=0)
    (expected,) = tight_llm.generate(PROMPT, exactly(20, DELTA, **options))
    for kind in RequestOutputKind:
        assert engine.add_request(kind.name, PROMPT, exactly(20, kind, **options)) == kind.name
    assert engine.get_num_unfinished_requests() == 3
    outputs = finish(engine)
    wholes, deltas, finals = (
        [output for output in outputs if output.request_id == kind.name]
        for kind in RequestOutputKind
    )
    assert len(finals) == 1 and len(wholes) > 1
    for stream in (wholes, deltas, finals):
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
    assert sum(delta.prompt_logprobs is not None for delta in deltas) == 1
    assert all(len(whole.prompt_logprobs) == 21 for whole in wholes)

    for sample in expected.outputs:
        pieces = [piece for d in deltas for piece in d.outputs if piece.index == sample.index]
        for parts in (
            pieces,
            [wholes[-1].outputs[sample.index]],
            [finals[0].outputs[sample.index]],
        ):
            values = [value for part in parts for value in part.logprobs.values]
            assert "".join(part.text for part in parts) == sample.text
            assert [token for part in parts for token in part.token_ids] == sample.token_ids
            assert values == pytest.approx(sample.logprobs.values, abs=1e-3)
            assert parts[-1].cumulative_logprob == pytest.approx(sum(values), abs=1e-3)
            assert parts[-1].finish_reason == sample.finish_reason


def test_requests_may_arrive_between_any_steps(tight_llm, engine):
    prompts = [id_prompt(40, seed) for seed in range(5)]
    expected = tight_llm.generate(prompts, exactly(40))
    deltas = []
    with preempting(tight_llm):
        for index, prompt in enumerate(prompts):
            engine.add_request(str(index), prompt, exactly(40, DELTA))
            deltas += take_steps(engine, index)
        deltas += finish(engine)
    for index, output in enumerate(expected):
        assert tokens_of(deltas, str(index)) == output.outputs[0].token_ids
    assert engine.step() == []


def test_an_id_is_taken_until_its_last_output_or_its_abort(engine):
    engine.add_request("a", PROMPT, exactly(2))
    with pytest.raises(ValueError, match="request_id='a' belongs to an unfinished request"):
        engine.add_request("a", PROMPT, exactly(9))
    assert len(finish(engine)[-1].outputs[0].token_ids) == 2
    engine.add_request("a", PROMPT, exactly(50, DELTA))
    take_steps(engine, 4)
    engine.abort_request("a")
    engine.add_request("a", PROMPT, exactly(3, DELTA))
    assert len(tokens_of(finish(engine), "a")) == 3


@pytest.mark.parametrize("after", [0, 1, 6], ids=["queued", "in prefill", "decoding"])
def test_an_aborted_request_gives_no_more_outputs(engine, after):
    for name in ("one", "two", "spared"):
        engine.add_request(name, PROMPT, exactly(12, n=2))
    take_steps(engine, after)
    engine.abort_request(["one", "two", "one", "nobody"])
    assert engine.get_num_unfinished_requests() == 1
    assert {output.request_id for output in finish(engine)} == {"spared"}


def test_bad_input_is_refused_by_name_and_queues_nothing(engine):
    for cause, arguments in [
        ("request_id", (1, PROMPT, exactly(1))),
        ("params", ("a", PROMPT, None)),
        ("params", ("a", PROMPT, BeamSearchParams(2, 2))),
        ("output_kind", ("a", PROMPT, exactly(1, "delta"))),
        ("prompt", ("a", [PROMPT], exactly(1))),
        ("max_model_len", ("a", id_prompt(200), exactly(1))),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.add_request(*arguments)
    for ids in (1, None, ["a", 1]):
        with pytest.raises(ValueError, match="request_ids"):
            engine.abort_request(ids)


def test_the_result_of_add_lora_is_not_taken_for_an_id(engine):
    with pytest.raises(ValueError, match="lora_id"):
        engine.remove_lora(True)


def test_generate_meanwhile_loses_nothing_and_waits_only_for_its_own(tight_llm, engine):
    (expected,) = tight_llm.generate(PROMPT, exactly(60))
    expected = expected.outputs[0].token_ids
    engine.add_request("long", PROMPT, exactly(60, DELTA))
    engine.add_request("short", PROMPT, exactly(6, DELTA))
    deltas = take_steps(engine, 3)
    (other,) = tight_llm.generate(PROMPT, exactly(10))
    assert other.outputs[0].token_ids == expected[:10]
    assert (tight_llm.stats().requests, engine.get_num_unfinished_requests()) == (1, 2)
    deltas += finish(engine)
    assert tokens_of(deltas, "long") == expected
    assert tokens_of(deltas, "short") == expected[:6]


def test_only_a_stream_is_scheduled_as_one(tight_llm, engine, monkeypatch):
    kinds = []
    add = tight_llm._engine.scheduler.add

    def note_and_add(request):
        kinds.append(request.params.output_kind)
        add(request)

    monkeypatch.setattr(tight_llm._engine.scheduler, "add", note_and_add)
    params = exactly(1, DELTA)
    tight_llm.generate(PROMPT, params)
    tight_llm.chat([{"role": "user", "content": "a"}], params)
    tight_llm.beam_search(PROMPT, BeamSearchParams(2, 2))
    tight_llm.score_continuations(["a"], ["b"])
    engine.add_request("a", PROMPT, params)
    finish(engine)
    assert kinds == [FINAL_ONLY] * 4 + [DELTA]


def test_sleep_ends_requests_and_the_next_step_says_so(tight_llm, engine):
    engine.add_request("a", PROMPT, exactly(50, FINAL_ONLY))
    take_steps(engine, 5)
    tight_llm.sleep()
    try:
        with pytest.raises(EngineAsleepError):
            engine.add_request("b", PROMPT, exactly(1))
        (output,) = finish(engine)
    finally:
        tight_llm.wake_up()
    assert output.outputs[0].finish_reason == "abort" and output.outputs[0].token_ids


@pytest.mark.parametrize("after", range(2, 6))
def test_a_weight_update_loses_no_token_and_no_ending(tight_llm, engine, after):
    (expected,) = tight_llm.generate(PROMPT, exactly(3))
    engine.add_request("a", PROMPT, exactly(3, DELTA))
    deltas = take_steps(engine, after)
    tight_llm.load_weights(tight_llm.get_weights())
    deltas += finish(engine)
    assert tokens_of(deltas, "a") == expected.outputs[0].token_ids
    assert deltas[-1].finished


def test_a_failed_step_raises_and_the_next_gives_the_errors(tight_llm, engine, monkeypatch):
    for kind in RequestOutputKind:
        engine.add_request(kind.name, PROMPT, exactly(50, kind))
    take_steps(engine, 4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(tight_llm._engine.scheduler, "plan", lambda: 1 / 0)
        engine.step()
    samples = [output.outputs[0] for output in engine.step()]
    assert [sample.finish_reason for sample in samples] == ["error"] * 3
    assert "ZeroDivisionError" in samples[0].stop_reason


def test_no_request_outlives_its_last_output(engine):
    def live_requests():
        gc.collect()
        return sum(type(each) is Request for each in gc.get_objects())

    before = live_requests()
    for index in range(6):
        engine.add_request(str(index), PROMPT, exactly(4, RequestOutputKind(index % 3)))
    engine.abort_request("0")
    finish(engine)
    engine.step()
    assert live_requests() <= before


def test_a_closed_engine_reports_its_requests_and_is_freed_at_once(tiny_checkpoint):
    llm = LLM(tiny_checkpoint, devices="cpu", **TIGHT)
    engine = llm.llm_engine
    engine.add_request("a", PROMPT, exactly(5))
    llm.close()
    assert [output.outputs[0].finish_reason for output in finish(engine)] == ["abort"]
    with pytest.raises(EngineDeadError):
        engine.step()
    with pytest.raises(EngineDeadError):
        engine.add_request("a", PROMPT, exactly(5))
    inner = weakref.ref(llm._engine)
    del llm, engine
    assert inner() is None


def test_params_pass_through_json(engine):
    fields = json.loads(json.dumps(dataclasses.asdict(exactly(3, FINAL_ONLY))))
    engine.add_request("a", PROMPT, SamplingParams(**fields))
    assert len(finish(engine)) == 1
