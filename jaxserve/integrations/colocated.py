"""An engine in each rank of a trainer that runs under Accelerate, as TRL and ms-swift do."""

from __future__ import annotations

from typing import Any

from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache

from jaxserve.llm import LLM

_MOST_SEQUENCES = 1024  # A trainer asks for its whole batch at once; the rest can wait their turn.


def build(
    model: str,
    accelerator: Any,
    tensor_parallel_size: int,
    max_num_seqs: int,
    **options: Any,
) -> LLM:
    """An engine on this rank's device, asleep and without weights: the trainer has those."""
    device = accelerator.device
    card = accelerator.local_process_index if device.index is None else device.index
    defaults = dict(
        devices=[card] if device.type == "cuda" else "cpu",
        tensor_parallel_size=tensor_parallel_size,
        distributed_executor_backend="external_launcher" if tensor_parallel_size > 1 else None,
        seed=accelerator.process_index // tensor_parallel_size,
        max_num_seqs=min(max_num_seqs, _MOST_SEQUENCES),
        load_format="dummy",
        # Trainers score a token over the whole vocabulary, whatever top-k and top-p left of it.
        logprobs_mode="temperature_logprobs",
    )
    clear_device_cache()
    llm = LLM(model, **defaults | options)
    # This drops the random weights, so a tensor that the trainer never sends is an error.
    llm.sleep(level=2)
    return llm


def wake(llm: LLM, *tags: str) -> None:
    """PyTorch must first give back the memory that it has cached."""
    if llm.is_sleeping():
        clear_device_cache()
        llm.wake_up(tags)


def pooled(llm: LLM, prompts: list[Any], rank: int) -> tuple[list[Any], slice]:
    """The prompts of all the ranks that share this engine, and which of them are this one's."""
    config = llm.engine_config
    if not config.spans_processes:
        return prompts, slice(None)
    return gathered(prompts, rank, config.tensor_parallel_size)


def gathered(prompts: list[Any], rank: int, size: int) -> tuple[list[Any], slice]:
    """The same for groups of `size` ranks. Every rank of every group must call it."""
    place = rank % size
    by_rank = gather_object([prompts])[rank - place :][:size]
    start = sum(map(len, by_rank[:place]))
    return [prompt for part in by_rank for prompt in part], slice(start, start + len(prompts))
