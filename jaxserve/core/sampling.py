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
from jaxserve.core.drafts import drafts_under_one_mask
from jaxserve.core.plan import Ranking, Sampling
from jaxserve.core.request import Request, Sequence
from jaxserve.core.step import Step
from jaxserve.sampling_params import LogitsProcessor


def mask_scratch(max_sequences: int, vocab_size: int) -> np.ndarray:
    """Kept from step to step, since touching megabytes of fresh memory takes milliseconds."""
    return np.zeros((max_sequences, mask_words(vocab_size)), np.uint32)


def prepare_sampling(step: Step, scratch: np.ndarray) -> Sampling:
    """`scratch` is from `mask_scratch`. The result is valid until the next call."""
    masked: dict[int, Sequence] = {}  # by slot
    processors: dict[int, Callable[[np.ndarray], np.ndarray]] = {}
    cuts = []
    for draw, slot in step.constrained:
        seq = step.drawing[draw]
        if seq.finish_reason:
            continue
        request = seq.request
        constraints = request.constraints
        banned = constraints.banned_after(seq.output) if constraints.depends_on_output else ()
        if seq.grammar or banned != seq.banned:
            seq.banned = banned
            masked[slot] = seq
        if constraints.depends_on_output and draw in step.drafted:
            # A slot has one mask, so the step ends where a draft would change it.
            later = step.drafted[draw]
            kept = drafts_under_one_mask(seq, len(later))
            if kept < len(later):
                cuts.append(later[kept - 1] if kept else draw)
        if request.params.logits_processors:
            processors[draw] = partial(_process, request.params.logits_processors, seq.output)
        elif not (seq.grammar or constraints.depends_on_output):
            seq.is_constrained = False

    slots = sorted(masked, key=lambda slot: masked[slot].grammar is None)
    masks = scratch[: len(slots)]
    _fill_masks([masked[slot] for slot in slots], masks)
    step.searches = [request for request in step.searches if not request.finished]
    return Sampling(
        mask_slots=slots,
        masks=masks,
        rankings=[_ranking(request) for request in step.searches],
        processors=processors,
        cuts=cuts,
    )


def _fill_masks(sequences: list[Sequence], masks: np.ndarray) -> None:
    """The sequences with a grammar come first."""
    grammars = [seq.grammar for seq in sequences if seq.grammar]
    if grammars:
        grammars[0].fill_masks(grammars, masks[: len(grammars)])
    masks[len(grammars) :] = 0xFFFFFFFF
    for row, seq in enumerate(sequences):
        if seq.request.constraints.mask is not None:
            masks[row] &= seq.request.constraints.mask
        if seq.banned:
            forbid(masks[row], seq.banned)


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
