"""The bounds on what a request carries, in Python. Those of HTTP alone are in tests/server."""

import asyncio
import collections
import itertools
import random
import threading
import types
from unittest import mock

import pytest

from jaxserve import SamplingParams, StructuredOutputsParams
from jaxserve.engine.offload import off_loop
from jaxserve.text import masks
from jaxserve.text.stream import TextStream
from jaxserve.text.template import Template

HELLO = [{"role": "user", "content": "Hello"}]
LONG = "a " * 2**18
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda llm: llm.generate("a" * 6_000_000), "characters long"),
        (lambda llm: llm.generate(LONG), "more tokens than max_model_len"),
        (lambda llm: llm.generate({"prompt_token_ids": range(10**10)}), "max_model_len"),
        (lambda llm: llm.generate({"prompt": "a", "cache_salt": LONG}), "cache_salt"),
        (lambda llm: llm.score_continuations([LONG], ["a"]), "contexts: .* max_model_len"),
        (lambda llm: llm.score_continuations(["a"], [LONG]), "continuations: .* max_model_len"),
        (lambda llm: llm.chat([{"role": "user", "content": LONG}]), "messages: .* max_model_len"),
        (lambda llm: llm.chat(HELLO * 10**6), "messages may hold"),
        (lambda llm: llm.chat(HELLO, tools=[{"a": LONG}] * 2), "characters long"),
        (lambda llm: llm.chat(HELLO, chat_template_kwargs={"a": LOOP}), "values in all"),
    ],
)
def test_too_much_is_refused_before_it_is_tokenized_whole(tiny_llm, monkeypatch, call, reason):
    encode = tiny_llm.codec.encode

    def encode_little(text, *options, **named):
        assert len(text) <= 2**16
        return encode(text, *options, **named)

    monkeypatch.setattr(tiny_llm.codec, "encode", encode_little)
    with pytest.raises(ValueError, match=reason):
        call(tiny_llm)


def test_a_long_text_that_fits_is_tokenized_whole(tiny_llm, monkeypatch):
    codec = tiny_llm.codec
    text = " assistant" * 20_000
    ids = codec.encode(text)
    monkeypatch.setattr(codec, "max_model_len", len(ids))
    assert len(text) > 4 * len(ids) and codec.encode_prompt("prompt", text) == ids


@pytest.mark.parametrize("outer", ["%s", "{%% macro m() %%}%s{%% endmacro %%}{{ m() }}"])
def test_a_template_is_stopped_while_it_renders(outer):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = outer % "{% for m in messages %}{{ eos_token }}{% endfor %}"
    template = Template(source, 100, {})
    assert template.render(HELLO * 10, eos_token="e" * 10) == "e" * 100
    with pytest.raises(ValueError, match="100 characters"):
        template.render(HELLO * 11, eos_token="e" * 10)
    # The caller's own use of the same template is not bounded.
    assert render_jinja_template([HELLO], chat_template=source, eos_token=LONG)[0] == [LONG]
    with pytest.raises(ValueError, match="100 characters"):
        Template(source + "{{ raise_exception('too late') }}", 100, {}).render(
            HELLO, eos_token=LONG
        )


def test_a_regex_that_fixes_a_huge_text_is_served(tiny_llm):
    form = StructuredOutputsParams(regex="((a{1000}){1000}){1000}")
    (output,) = tiny_llm.generate("a", SamplingParams(n=4, max_tokens=3, structured_outputs=form))
    assert [(s.text, s.finish_reason) for s in output.outputs] == [("aaa", "length")] * 4


def test_a_grammar_that_holds_up_a_step_fails_alone(tiny_llm, monkeypatch):
    ticks = itertools.count(step=0.11)  # by this clock, each mask takes that long
    clock = types.SimpleNamespace(
        perf_counter=itertools.count().__next__, thread_time=ticks.__next__
    )
    monkeypatch.setattr(masks, "time", clock)
    form = StructuredOutputsParams(regex="[ab]{9}")
    params = [SamplingParams(n=n, max_tokens=3, structured_outputs=form) for n in (8, 1)]
    many, one = tiny_llm.generate(["a", "b"], params)
    assert {sample.finish_reason for sample in many.outputs} == {"error"}
    assert "take too long" in many.outputs[0].stop_reason
    assert one.outputs[0].finish_reason == "length" and set(one.outputs[0].text) <= {"a", "b"}


def test_the_step_after_a_slow_one_is_timed_from_its_start(tiny_llm, monkeypatch):
    import llguidance.numpy

    # Two masks are computed together, so a step is only known to be slow once it is over.
    monkeypatch.setattr(masks, "WAKING_SECONDS", 0)
    together = mock.Mock(wraps=llguidance.numpy.fill_next_token_bitmask_par)
    monkeypatch.setattr(llguidance.numpy, "fill_next_token_bitmask_par", together)
    clock = types.SimpleNamespace(
        perf_counter=lambda: together.call_count, thread_time=itertools.count(step=0.11).__next__
    )
    monkeypatch.setattr(masks, "time", clock)
    form = StructuredOutputsParams(regex="[ab]{9}")
    (output,) = tiny_llm.generate("a", SamplingParams(n=2, max_tokens=5, structured_outputs=form))
    assert [sample.finish_reason for sample in output.outputs] == ["error"] * 2


def test_preparing_stops_when_its_caller_leaves(tiny_llm):
    began, go_on = threading.Event(), threading.Event()
    read = []

    class Prompt(dict):
        def get(self, key):
            read.append(id(self))
            began.set()
            go_on.wait()
            return super().get(key)

    async def main():
        prompts = [Prompt(prompt="a") for _ in range(5)]
        task = asyncio.create_task(
            off_loop(tiny_llm._engine.prepare, prompts, [SamplingParams()] * 5)
        )
        await asyncio.to_thread(began.wait)
        task.cancel()
        for _ in range(5):
            await asyncio.sleep(0)
        still_held = not task.done()
        go_on.set()
        await asyncio.wait([task])
        assert still_held and task.cancelled() and len(set(read)) == 1

    asyncio.run(main())


def test_each_call_is_a_batch_that_makes_way_for_the_next(tiny_llm):
    engine = tiny_llm.llm_engine
    engine.add_request("large", "a", SamplingParams(n=4096, max_tokens=50, ignore_eos=True))
    for _ in range(4):
        engine.step()
    before = tiny_llm.stats()
    tiny_llm.generate("b", SamplingParams(max_tokens=2))
    assert tiny_llm.stats().steps - before.steps <= 4 and before.requests == 1
    engine.abort_request("large")
    engine.step()


def test_stats_do_not_walk_the_queue(tiny_llm, monkeypatch):
    class Unwalkable(collections.OrderedDict):
        def __iter__(self):
            raise AssertionError("it walked the queue")

    names = [str(index) for index in range(5)]
    for name in names:
        tiny_llm.llm_engine.add_request(name, "a", SamplingParams(n=2))
    scheduler = tiny_llm._engine.scheduler
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "waiting", Unwalkable(scheduler.waiting))
        stats = tiny_llm.stats()
    tiny_llm.llm_engine.abort_request(names)
    assert (stats.requests, stats.waiting) == (5, 10)


@pytest.mark.parametrize("include", [False, True])
def test_long_stop_strings_are_found_in_long_text_however_it_is_read(tiny_llm, include):
    rng = random.Random(0)
    text = "".join(rng.choices("ab", k=10_000))
    stops = [text[at : at + 1000] + "c" for at in range(0, 8000, 40)] + [text[8000:9024]]
    for chance in (0, 0.01, 1):
        stream = TextStream(tiny_llm.codec, [9], stop=stops, include_stop=include)
        taken = ""
        for token in tiny_llm.codec.encode(text):
            if matched := stream.push(token):
                break
            taken += stream.take() if rng.random() < chance else ""
        assert (matched, taken + stream.take()) == (stops[-1], text[: 9024 if include else 8000])
