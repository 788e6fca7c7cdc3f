"""What every trainer reads from an output."""

from __future__ import annotations

from jaxserve.errors import EngineError
from jaxserve.outputs import CompletionOutput, RequestOutput


def only_sample(output: RequestOutput) -> CompletionOutput:
    """Raises if it failed: no trainer reads the reason, and each would learn from the fragment."""
    (sample,) = output.outputs
    if sample.finish_reason == "error":
        raise EngineError(f"a rollout failed: {sample.stop_reason}")
    return sample


def sampled_logprobs(sample: CompletionOutput) -> list[float]:
    """Of each token that was drawn. Empty if none were asked for."""
    return [] if sample.logprobs is None else sample.logprobs.values.tolist()
