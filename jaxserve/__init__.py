"""An LLM and vision-language inference engine in JAX.

`__all__` is the public surface. Importing it loads neither JAX nor a tokenizer library.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxserve.engine_args import AsyncEngineArgs, EngineArgs
from jaxserve.errors import EngineAsleepError, EngineDeadError, EngineError
from jaxserve.flags import FlexibleArgumentParser
from jaxserve.inputs import TextPrompt, TokensPrompt
from jaxserve.lora.request import LoRARequest
from jaxserve.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    ContinuationScore,
    Logprob,
    Logprobs,
    RequestMetrics,
    RequestOutput,
    SamplingMask,
    Stats,
    WeightVersionSpan,
)
from jaxserve.sampling_params import (
    BeamSearchParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

if TYPE_CHECKING:
    from jaxserve.async_llm import AsyncLLM, AsyncLLMEngine
    from jaxserve.llm import LLM
    from jaxserve.llm_engine import LLMEngine

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "ContinuationScore",
    "EngineArgs",
    "EngineAsleepError",
    "EngineDeadError",
    "EngineError",
    "FlexibleArgumentParser",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "Logprobs",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingMask",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "WeightVersionSpan",
]

_ON_DEMAND = {
    "LLM": "jaxserve.llm",
    "AsyncLLM": "jaxserve.async_llm",
    "AsyncLLMEngine": "jaxserve.async_llm",
    "LLMEngine": "jaxserve.llm_engine",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)
