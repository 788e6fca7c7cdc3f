"""Prepares a step's draws while its forward pass runs.

By then the step before has been committed, so every token so far is known. Grammars, bad words
and min_tokens therefore all come down to a mask, and none of them makes the device wait.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxserve.core.beams import MAX_STOP_IDS
from jaxserve.core.constraints import forbid, mask_words
from jaxserve.core.plan import Ranking, Sampling
from jaxserve.core.request import Request, Sequence
from jaxserve.core.step import Step
from jaxserve.sampling_params import LogitsProcessor


def prepare_sampling(step: Step, vocab_size: int) -> Sampling:
    masked: dict[int, Sequence] = {}  # by slot
    processors: dict[int, Callable[[np.ndarray], np.ndarray]] = {}
    for draw, slot in step.constrained:
        seq = step.drawing[draw]
        if seq.finish_reason:
            continue
        request = seq.request
        banned = request.constraints.banned_after(seq.output)
        if seq.grammar or banned != seq.banned:
            seq.banned = banned
            masked[slot] = seq
        if request.params.logits_processors:
            processors[draw] = partial(_process, request.params.logits_processors, seq.output)
        elif not (seq.grammar or request.constraints.depends_on_output):
            seq.is_constrained = False

    slots = sorted(masked, key=lambda slot: masked[slot].grammar is None)
    step.searches = [request for request in step.searches if not request.finished]
    return Sampling(
        mask_slots=slots,
        masks=_masks([masked[slot] for slot in slots], vocab_size),
        rankings=[_ranking(request) for request in step.searches],
        processors=processors,
    )


def _masks(sequences: list[Sequence], vocab_size: int) -> np.ndarray:
    """The sequences with a grammar come first."""
    masks = np.empty((len(sequences), mask_words(vocab_size)), np.uint32)
    grammars = [seq.grammar for seq in sequences if seq.grammar]
    if grammars:
        grammars[0].fill_masks(grammars, masks[: len(grammars)])
    masks[len(grammars) :] = 0xFFFFFFFF
    for row, seq in enumerate(sequences):
        if seq.request.constraints.mask is not None:
            masks[row] &= seq.request.constraints.mask
        if seq.banned:
            forbid(masks[row], seq.banned)
    return masks


def _ranking(request: Request) -> Ranking:
    assert request.beams
    slots = [beam.slot for beam in request.sequences if beam.slot is not None]
    stop_ids = sorted(request.stop_rule.stop_ids)[:MAX_STOP_IDS]
    return Ranking(slots, request.beams.logprobs, stop_ids)


def _process(
    processors: list[LogitsProcessor], output: list[int], logits: np.ndarray
) -> np.ndarray:
    for processor in processors:
        result = np.asarray(processor(list(output), logits.copy()), np.float32)
        if result.shape != logits.shape:
            raise ValueError(f"it must return shape {logits.shape}, not {result.shape}")
        logits = result
    return logits
