import asyncio
import contextlib
import gc
import io
import threading
import weakref

import pytest

from jaxserve import AsyncLLM, BeamSearchParams, RequestOutputKind, SamplingParams
from jaxserve.cli import main
from jaxserve.engine import pacing
from jaxserve.engine.delivery import Delivery
from jaxserve.errors import EngineDeadError, EngineError
from tests.engines import TIGHT

OPTIONS = dict(TIGHT, devices="cpu")


@pytest.fixture(scope="module")
def shared_llm(tiny_checkpoint):
    with AsyncLLM(tiny_checkpoint, **OPTIONS) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    stats = asyncio.run(shared_llm.stats())
    assert (stats.requests, stats.pages_in_use) == (0, 0)
    assert not shared_llm._thread._readers and not shared_llm._thread._due


@pytest.fixture
def steps(llm, monkeypatch):
    """`await steps(n)` lets the engine take n steps, and it takes no others."""
    engine, thread, left = llm._engine, llm._thread, [0]
    step = engine.step

    def counted_step():
        left[0] -= 1
        thread.paused = left[0] <= 0
        return step()

    async def allow(count):
        left[0] = count
        await llm._call(lambda _: setattr(thread, "paused", False))
        while await llm._call(lambda _: engine.busy and not thread.paused):
            pass

    monkeypatch.setattr(engine, "step", counted_step)
    thread.paused = True
    yield allow
    monkeypatch.undo()
    thread.post(lambda: setattr(thread, "paused", False)).result()


def exactly(tokens, **options):
    return SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0, **options)


async def collect(outputs):
    return [output async for output in outputs]


async def admitted(llm, count, coroutine):
    """Starts a task, and returns it once the engine holds `count` requests."""
    task = asyncio.ensure_future(coroutine)
    while (await llm.stats()).requests < count:
        pass
    return task


def test_deltas_add_up_to_the_last_cumulative_output(llm):
    params = exactly(30, n=3, logprobs=1, prompt_logprobs=0)
    *earlier, last = asyncio.run(collect(llm.generate("Hello world", params, "mine")))
    deltas = asyncio.run(collect(llm.generate("Hello world", params, delta=True)))
    assert earlier and not any(output.finished for output in earlier)
    assert (last.finished, last.request_id) == (True, "mine")
    assert sum(delta.prompt_logprobs is not None for delta in deltas) == 1
    for sample in last.outputs:
        pieces = [piece for d in deltas for piece in d.outputs if piece.index == sample.index]
        assert "".join(piece.text for piece in pieces) == sample.text
        assert [token for piece in pieces for token in piece.token_ids] == sample.token_ids
        assert sum(len(piece.logprobs) for piece in pieces) == 30


def test_output_kind_says_what_is_yielded(llm):
    def outputs(kind, **options):
        return asyncio.run(collect(llm.generate("a", exactly(9, output_kind=kind), **options)))

    (final,) = outputs(RequestOutputKind.FINAL_ONLY)
    deltas = outputs(RequestOutputKind.DELTA)
    assert final.finished and len(deltas) > 1
    assert [t for delta in deltas for t in delta.outputs[0].token_ids] == final.outputs[0].token_ids
    with pytest.raises(ValueError, match="delta=True contradicts output_kind"):
        outputs(RequestOutputKind.FINAL_ONLY, delta=True)
    with pytest.raises(ValueError, match="output_kind"):
        outputs("delta", delta=True)


def test_a_bad_request_raises_and_leaves_nothing(llm):
    with pytest.raises(ValueError, match="top_p"):
        asyncio.run(collect(llm.generate("a", SamplingParams(top_p=2))))
    with pytest.raises(ValueError, match="sampling_params"):
        asyncio.run(collect(llm.generate("a", BeamSearchParams(2, 2))))


@pytest.mark.parametrize("after", [0, 1, 5], ids=["queued", "in prefill", "decoding"])
def test_abort_ends_every_sample_and_only_its_own_request(llm, steps, after):
    async def scenario():
        prompt = {"prompt_token_ids": list(range(10, 40))}
        doomed = await admitted(llm, 1, collect(llm.generate(prompt, exactly(50, n=4), "doomed")))
        other = await admitted(llm, 2, collect(llm.generate("a", exactly(20), "other")))
        if after:
            await steps(after)
        for _ in range(2):
            await llm.abort("doomed")
        assert [sample.finish_reason for sample in (await doomed)[-1].outputs] == ["abort"] * 4
        await steps(100)
        assert len((await other)[-1].outputs[0].token_ids) == 20

    asyncio.run(scenario())


def test_abort_does_not_mistake_a_label_for_the_engines_own_id(llm, steps):
    async def scenario():
        spared = await admitted(llm, 1, collect(llm.generate("a", exactly(2), "spared")))
        (request,) = llm._thread._readers
        doomed = await admitted(llm, 2, collect(llm.generate("b", exactly(2), request.id)))
        await llm.abort([request.id, "nobody"])
        await steps(10)
        return [(await task)[-1].outputs[0].finish_reason for task in (spared, doomed)]

    timed = sum(llm.metrics().time_to_first_token.counts)
    assert asyncio.run(scenario()) == ["length", "abort"]
    assert (
        sum(llm.metrics().time_to_first_token.counts) == timed + 1
    )  # the other had no first token


def test_cancelling_one_of_two_with_the_same_id_spares_the_other(llm, steps):
    async def scenario():
        leaves = await admitted(llm, 1, collect(llm.generate("a", exactly(50), "same")))
        stays = await admitted(llm, 2, collect(llm.generate("b", exactly(9), "same")))
        beams = await admitted(
            llm, 3, llm.beam_search("c", BeamSearchParams(2, 40, ignore_eos=True))
        )
        await steps(4)
        leaves.cancel()
        beams.cancel()
        await asyncio.wait([leaves, beams])
        assert (await llm.stats()).requests == 1
        await steps(100)
        assert (await stays)[-1].outputs[0].finish_reason == "length"

    asyncio.run(scenario())


def test_a_slow_reader_gets_few_outputs_and_holds_up_nobody(llm, steps):
    async def scenario():
        async with contextlib.aclosing(llm.generate("a", exactly(90), delta=True)) as slow:
            first = await admitted(llm, 1, anext(slow))
            await steps(200)
            assert (await llm.stats()).requests == 0
            outputs = [await first, *await collect(slow)]
        assert len(outputs) <= 3
        assert sum(len(output.outputs[0].token_ids) for output in outputs) == 90

    asyncio.run(scenario())


def test_under_load_tokens_come_in_groups_and_none_is_lost(llm, monkeypatch):
    async def crowd():
        streams = (collect(llm.generate(str(i), exactly(14), delta=True)) for i in range(8))
        return [[o.outputs[0].token_ids for o in s] for s in await asyncio.gather(*streams)]

    free = asyncio.run(crowd())
    for limit in ("READERS_SHARE", "MIN_OUTPUTS_PER_SECOND", "MAX_SAVED_OUTPUTS"):
        monkeypatch.setattr(pacing, limit, 0)
    for groups, expected in zip(asyncio.run(crowd()), free, strict=True):
        assert [len(group) for group in groups] == [1, 13]
        assert [t for group in groups for t in group] == [t for group in expected for t in group]


def test_a_stream_gets_each_token_in_its_own_step_and_is_timed_by_the_token(llm, steps):
    async def scenario():
        stream = llm.generate("a", exactly(12), delta=True)
        reader = await admitted(llm, 1, collect(stream))
        while (await llm.stats()).requests:
            await steps(1)
        return [len(output.outputs[0].token_ids) for output in await reader]

    before = llm.metrics()
    assert asyncio.run(scenario()) == [1] * 12
    after = llm.metrics()
    assert sum(after.inter_token_latency.counts) - sum(before.inter_token_latency.counts) == 11
    assert after.stats.generated_tokens - before.stats.generated_tokens == 12
    assert after.stats.requests == 0


@pytest.mark.parametrize(
    "seconds_an_output, rate", [(20e-6, 25_000), (100e-6, 5000), (0.01, 3000)], ids=str
)
def test_readers_get_half_of_the_time_and_never_less_than_the_floor(seconds_an_output, rate):
    pacer = pacing.Pacer(now=0)
    pacer.allowance = 0
    pacer.record(60, 60 * seconds_an_output)
    pacer.refill(now=0.008)
    assert pacer.allowance == pytest.approx(0.008 * rate)


def test_submit_takes_all_prompts_or_none_and_leaving_ends_them(llm, steps):
    async def scenario():
        for prompts, params, cause in [
            (["a", ""], exactly(3), "prompt 1"),
            ("a", exactly(3), "prompts"),
            (["a"], None, "params"),
        ]:
            with pytest.raises(ValueError, match=cause):
                await llm.submit(prompts, params)
        with await llm.submit(["a", "b"], exactly(50)) as left:
            assert (await llm.stats()).requests == 2
        assert (await llm.stats()).requests == 0
        assert await collect(left) == []

        params = exactly(3, output_kind=RequestOutputKind.FINAL_ONLY)
        with await llm.submit(["a", "b", "a"], params, "mine") as outputs:
            await steps(20)
            found = {index: (o.prompt, o.request_id) for index, o in await collect(outputs)}
        assert found == {0: ("a", "mine"), 1: ("b", "mine"), 2: ("a", "mine")}

    asyncio.run(scenario())


def test_it_describes_its_model_as_an_llm_does(llm, tight_llm):
    assert llm.engine_config == tight_llm.engine_config
    assert llm.model_config == tight_llm.model_config
    assert llm.max_model_len == tight_llm.max_model_len == 128
    assert llm.get_default_sampling_params() == tight_llm.get_default_sampling_params()
    shapes = {name: tensor.shape for name, tensor in tight_llm.get_weights().items()}
    assert llm.get_weight_shapes() == shapes
    ids = asyncio.run(llm.tokenize("Hello world"))
    assert ids == llm.codec.encode("Hello world") == llm.get_tokenizer().encode("Hello world")


def test_a_stuck_engine_is_abandoned_by_a_health_check(tiny_checkpoint, monkeypatch):
    async def scenario(llm):
        llm._thread.paused = True
        waiter = await admitted(llm, 1, collect(llm.generate("a")))
        monkeypatch.setattr(llm._thread, "stuck_for", lambda: 10.0)
        await llm.check_health()
        await llm.check_health(step_timeout=11)
        with pytest.raises(ValueError, match="step_timeout"):
            await llm.check_health(step_timeout=0)
        with pytest.raises(ValueError, match="reason"):
            llm.abandon("")
        for call in (llm.check_health(step_timeout=9), waiter):
            with pytest.raises(EngineDeadError, match="stuck"):
                await call

    with AsyncLLM(tiny_checkpoint, **OPTIONS) as llm:
        asyncio.run(scenario(llm))


def test_a_failed_step_reaches_every_waiter(llm, steps, monkeypatch):
    async def scenario():
        running = await admitted(llm, 1, collect(llm.generate("a", exactly(50, n=40))))
        waiting = await admitted(llm, 2, llm.beam_search("b", BeamSearchParams(2, 4)))
        await steps(3)
        with monkeypatch.context() as patch:
            patch.setattr(llm._engine.runner.launcher, "forward", lambda plan: 1 / 0)
            await steps(1)
        for task in (running, waiting):
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await task
        await llm.check_health()
        again = await admitted(llm, 1, llm.beam_search("b", BeamSearchParams(2, 4)))
        await steps(100)
        assert len((await again).sequences) == 2

    asyncio.run(scenario())


def test_a_fault_outside_the_step_is_fatal_and_reaches_the_waiter(tiny_checkpoint, monkeypatch):
    with AsyncLLM(tiny_checkpoint, **OPTIONS) as llm:
        monkeypatch.setattr(Delivery, "output", lambda *_, **__: 1 / 0)
        with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
            asyncio.run(collect(llm.generate("a", exactly(1))))
        with pytest.raises(EngineDeadError):
            asyncio.run(llm.check_health())


def test_closing_fails_waiters_and_later_callers(tiny_checkpoint):
    async def scenario(llm):
        llm._thread.paused = True
        waiter = await admitted(llm, 1, collect(llm.generate("a")))
        llm.close()
        for call in (waiter, collect(llm.generate("a")), llm.stats()):
            with pytest.raises(EngineDeadError):
                await call

    asyncio.run(scenario(AsyncLLM(tiny_checkpoint, **OPTIONS)))


def test_a_forgotten_engine_is_freed(tiny_checkpoint):
    before, llm = threading.enumerate(), AsyncLLM(tiny_checkpoint, **OPTIONS)
    asyncio.run(llm.abort("nothing"))
    engine = weakref.ref(llm._engine)
    del llm
    gc.collect()
    gc.collect()
    assert engine() is None
    assert not [t for t in threading.enumerate() if t not in before and "jaxserve-e" in t.name]


def test_the_terminal_chat_remembers_until_it_is_reset(llm, tiny_checkpoint, monkeypatch, capsys):
    def answer(*turns):
        roles = ["user", "assistant", "user"]
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, turns, strict=False)
        ]
        prompt = asyncio.run(llm.chat_prompt(messages))
        params = SamplingParams(temperature=0, max_tokens=6)
        return asyncio.run(collect(llm.generate(prompt, params)))[-1].outputs[0].text

    first = answer("Hello")
    second = answer("Hello", first, "Hello")
    assert first != second
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nHello\n/reset\nHello\n"))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    main(["chat", f"--model={tiny_checkpoint}", "--temperature=0", "--max-tokens=6", *flags])
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"
