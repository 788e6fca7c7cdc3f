"""The calls that `LLM` and `LLMEngine` share: memory, caches, weights and closing."""

from __future__ import annotations

from collections.abc import Sequence

from jaxserve.config import EngineConfig
from jaxserve.engine.engine import Engine
from jaxserve.engine.group import GroupEngine
from jaxserve.engine.info import EngineInfo
from jaxserve.engine.lock import EngineLock
from jaxserve.engine.stepping import SteppedRequests
from jaxserve.engine.updates import Weights
from jaxserve.stats import Stats


def build_engine(config: EngineConfig) -> Engine:
    return GroupEngine(config) if config.spans_processes else Engine(config)


class EngineControls(EngineInfo):
    _lock: EngineLock
    _stepped: SteppedRequests

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Also empties the cache of image features. It cannot fail, so it returns True."""
        with self._lock.held():
            self._stepped.recheck()
            self._engine.reset_prefix_cache(reset_running_requests)
        return True

    def reset_encoder_cache(self) -> None:
        """Empties the cache of image features, which is the only cache of images."""
        with self._lock.held():
            self._engine.reset_encoder_cache()

    reset_mm_cache = reset_encoder_cache

    def sleep(self, level: int = 1) -> None:
        """Frees the device. Level 1 parks the weights on the host, and level 2 drops them."""
        with self._lock.held():
            self._stepped.recheck()
            self._engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Takes back the memory, or that of "weights" or "kv_cache". True if all is awake now."""
        with self._lock.held():
            return self._engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return bool(self._engine.readiness.asleep)

    def load_weights(self, weights: Weights) -> int:
        """Copies in some or all tensors, by Hugging Face's names, and returns the new version.

        Takes (name, tensor) pairs or a dict, from JAX, NumPy or PyTorch; or the path of a
        safetensors file or a checkpoint's folder.
        """
        with self._lock.held():
            self._stepped.recheck()
            return self._engine.load_weights(weights)

    def stats(self) -> Stats:
        """Does not wait for another thread's call, so its numbers may be a step apart."""
        lock = self._lock.held()  # This refuses a forked child.
        if self._engine.must_recover:
            with lock:
                self._engine.recover()
        return self._engine.read_stats()

    def close(self) -> None:
        """Frees the device's memory. The object cannot be used afterwards."""
        with self._lock.held():
            self._stepped.recheck()
            self._engine.close()

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()
