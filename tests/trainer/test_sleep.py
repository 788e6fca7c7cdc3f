import gc

import jax
import numpy as np
import pytest

from jaxserve import LLM, EngineAsleepError, EngineDeadError, EngineError
from tests.engines import ROOMY, assert_clean
from tests.trainer.conftest import VALUES, assert_serves, logprobs, run, stored


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_waking_gives_the_same_answer_from_empty_pages(either_llm):
    llm = either_llm
    run(llm)
    assert run(llm).num_cached_tokens > 0
    llm.reset_prefix_cache()
    before = run(llm)
    for _ in range(2):
        llm.sleep()
        llm.sleep()  # Sleeping twice does nothing.
        assert llm.is_sleeping()
        with pytest.raises(EngineAsleepError, match="wake_up"):
            run(llm)
        llm.wake_up()
        llm.wake_up()
        after = run(llm)
        assert not llm.is_sleeping() and after.num_cached_tokens == 0
        assert after.weight_version == before.weight_version
        np.testing.assert_array_equal(logprobs(after), logprobs(before))
    assert_clean(llm)


@pytest.mark.parametrize("level", [1, 2])
def test_each_tag_brings_back_its_own_memory_and_no_more(llm, level):
    llm.sleep()  # Whatever the last request left on the device goes now.
    llm.wake_up()
    claims, awake = llm.memory_plan.claims, live_bytes()
    pages = sum(size for name, size in claims.items() if name.startswith(("KV", "step")))
    for first, size in (("weights", claims["weights"]), ("kv_cache", pages)):
        llm.sleep(level)
        asleep = live_bytes()
        assert awake - asleep == claims["weights"] + pages
        llm.wake_up([first])
        assert live_bytes() - asleep == size and llm.is_sleeping()
        with pytest.raises(EngineAsleepError):
            run(llm)
        llm.wake_up()
        assert live_bytes() == awake


def test_after_level_2_every_tensor_must_be_loaded(either_llm, new):
    llm, tensors = either_llm, stored(new)
    llm.sleep(2)
    with pytest.raises(EngineAsleepError, match=r"wake_up\(\['weights'\]\)"):
        llm.load_weights(tensors)
    llm.wake_up(["weights"])
    last = tensors.pop(VALUES)  # It shares an array with two tensors that do arrive.
    for pair in tensors.items():
        llm.load_weights([pair])
    llm.sleep(1)
    llm.wake_up()
    for call in (lambda: run(llm), llm.get_weights):
        with pytest.raises(EngineAsleepError, match=f"1 of the weights .* {VALUES}"):
            call()
    llm.load_weights({VALUES: last})
    assert_serves(llm, new)


def test_only_changed_weights_are_parked_again(llm, new, monkeypatch):
    residence = llm._engine.store
    monkeypatch.setattr(residence, "in_host_memory", False)
    llm.sleep()
    llm.wake_up()
    first = dict(residence._parked)
    llm.load_weights({VALUES: stored(new)[VALUES]})
    llm.sleep()
    assert sum(residence._parked[index] is not first[index] for index in first) == 1
    llm.wake_up()
    np.testing.assert_array_equal(llm.get_weights()[VALUES], stored(new)[VALUES])


def test_a_failed_wake_leaves_the_engine_asleep_and_whole(llm, old, monkeypatch):
    def full():
        raise MemoryError

    llm.sleep()
    asleep = live_bytes()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(llm._engine.runner, "allocate", full)
        llm.wake_up()
    assert llm.is_sleeping() and live_bytes() == asleep
    llm.wake_up()
    assert_serves(llm, old)


def test_waking_on_a_full_card_says_what_to_do(llm, monkeypatch):
    class FullCard:
        def available(self):
            return 0

    llm.sleep()
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="empty_cache"):
        patch.setattr(llm._engine.runner, "card", FullCard())
        llm.wake_up(["weights"])


def test_bad_arguments_are_named(llm):
    for level in (0, 3, True, "1"):
        with pytest.raises(ValueError, match="level"):
            llm.sleep(level)
    for tags in ("weights", ["kv"], 1):
        with pytest.raises(ValueError, match="tags"):
            llm.wake_up(tags)
    assert not llm.is_sleeping()


def test_a_closed_engine_does_not_wake(old):
    with LLM(old, devices="cpu", **ROOMY) as llm:
        llm.sleep()
    with pytest.raises(EngineDeadError):
        llm.wake_up()
