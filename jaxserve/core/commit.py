"""Digests a step's result: appends tokens, moves beams on, and ends what has finished."""

from __future__ import annotations

import time

import numpy as np

from jaxserve.core.drafts import note_drafts
from jaxserve.core.plan import NO_TOKEN_LEFT, Result
from jaxserve.core.request import Request, Sequence
from jaxserve.core.scheduler import Scheduler
from jaxserve.core.step import Step


def commit(scheduler: Scheduler, step: Step, result: Result) -> list[Request]:
    """Returns the requests that have news."""
    if result.scores is not None:
        # Also for requests that have ended: others may have borrowed their blocks.
        _scatter(result.scores, step.score_destinations)

    changed: dict[Request, None] = {}
    for draw, seq in enumerate(step.drawing[: len(step.drawing) - step.draft_count]):
        # The step was planned before the last was committed, so it may hold finished sequences.
        request = seq.request
        if not (seq.finish_reason or request.beams or draw in result.errors):
            seq.in_flight -= 1
            _append_token(scheduler, seq, result, draw)
            changed[request] = None

    scheduler.counts.drafted_tokens += step.draft_count
    for first, later in step.drafted.items():
        _accept_drafts(scheduler, step.drawing[first], result, later)

    for draw, error in result.errors.items():
        seq = step.drawing[draw]
        if not seq.finish_reason:
            scheduler.end(seq.request, "error", error)
            changed[seq.request] = None

    first = 0
    for request in step.searches:
        assert result.rankings is not None
        ranking = result.rankings[first : first + len(request.sequences)]
        first += len(ranking)
        if not request.finished:
            _advance_beams(scheduler, request, ranking)
            if request.finished:
                changed[request] = None
    return list(changed)


def _accept_drafts(scheduler: Scheduler, seq: Sequence, result: Result, draws: range) -> None:
    """Each right draft is a token computed already, and the draw after it counts."""
    for draw in draws:
        if seq.finish_reason or result.tokens[draw] < 0:
            break
        scheduler.counts.accepted_tokens += 1
        if seq.lease:  # Otherwise it has been preempted since.
            seq.computed += 1
        _append_token(scheduler, seq, result, draw)
    seq.drafts_in_flight -= len(draws)


def _append_token(scheduler: Scheduler, seq: Sequence, result: Result, draw: int) -> None:
    request = seq.request
    if result.routed:
        # Each position's are taken once, so recomputing it after a preemption changes nothing.
        stop = seq.prompt.length + len(seq.output)
        seq.routed.append(result.routed(draw, stop - 1 if seq.output else 0, stop))
    if request.max_tokens == 0:
        scheduler.finish(seq, "length")
        return

    token = result.tokens[draw]
    seq.output.append(token)
    scheduler.counts.generated_tokens += 1
    if not request.metrics.first_token_ts:
        request.metrics.first_token_ts = time.monotonic()
    if request.logprob_bytes:
        start = draw * result.logprob_stride
        seq.logprobs += result.logprobs[start : start + request.logprob_bytes]
    if result.survivors and result.survivors[draw]:
        seq.survivors.append(result.survivors[draw])
    if result.drafts:
        note_drafts(seq, token, result.drafts[draw])

    ending = request.stop_rule.ending(token, len(seq.output), seq.text)
    if ending:
        scheduler.finish(seq, *ending)
    elif seq.grammar:
        seq.grammar.accept(token)


def _advance_beams(scheduler: Scheduler, request: Request, ranking: np.ndarray) -> None:
    search = request.beams
    assert search
    beams = request.sequences
    scheduler.counts.generated_tokens += search.width
    histories = [(beam.output, beam.text) for beam in beams]
    successors = search.advance(ranking, histories, request.stop_rule)
    if not successors:
        if search.best:
            scheduler.end(request, "stop")
        else:
            scheduler.end(request, "error", NO_TOKEN_LEFT)
        return

    request.beam_steps.append((search.parents, search.logprobs))
    for beam, successor in zip(beams, successors, strict=True):
        beam.output = successor.output
        beam.text = successor.text
        beam.in_flight -= 1

    # A beam takes its parent's full pages. The one still being filled stays its own, and the
    # device copies the parent's into it. A search that has been preempted has no pages to trade.
    leases = [beam.lease for beam in beams if beam.lease]
    if leases:
        full = (request.prompt.length + len(beams[0].output) - 1) // scheduler.pool.page_size
        columns = range(search.common_pages, full)
        search.common_pages += scheduler.pool.trade(leases, search.parents, columns)


def _scatter(table: np.ndarray, destinations: list[np.ndarray]) -> None:
    row = 0
    for destination in destinations:
        count, width = destination.shape
        destination[:] = table[row : row + count, :width]
        row += count
