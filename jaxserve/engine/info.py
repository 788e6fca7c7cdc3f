"""What `LLM`, `LLMEngine` and `AsyncLLM` tell of their model. None of it waits for a step."""

from __future__ import annotations

from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.engine.engine import Engine
from jaxserve.models.spec import ModelConfig
from jaxserve.runtime.memory import MemoryPlan
from jaxserve.sampling_params import SamplingParams
from jaxserve.text.codec import Codec


class EngineInfo:
    _engine: Engine

    @property
    def engine_config(self) -> EngineConfig:
        """The options that the engine was built with."""
        return self._engine.config

    @property
    def model_config(self) -> ModelConfig:
        """The architecture, for `jaxserve.training.token_logprobs`."""
        return self._engine.checkpoint.config

    @property
    def max_model_len(self) -> int:
        return self._engine.max_model_len

    @property
    def memory_plan(self) -> MemoryPlan:
        return self._engine.memory_plan

    @property
    def codec(self) -> Codec | None:
        """The engine's own tokenizer, which needs no transformers and which any thread may use."""
        return self._engine.codec

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._engine.intake.codec("get_tokenizer").tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` uses when it is given no params: the checkpoint's own settings."""
        return self._engine.default_params()

    def get_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that `load_weights` takes, by Hugging Face's names."""
        parts = self._engine.runner.blueprint.parts
        return {name: tuple(part.shape) for name, (_, part) in parts.items()}
