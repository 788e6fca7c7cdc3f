"""Computes llguidance's masks for a step, and gives up on grammars that hold the step up.

llguidance bounds the work of one mask, but at up to a tenth of a second, and a step may need
hundreds. No check at the start can find all such grammars, since the cost depends on the text.
"""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Once a step's masks have taken this long, the rest are computed one at a time, and timed.
# So are all those of the next step.
SLOW_STEP_SECONDS = 0.25
MASKS_PER_THREAD = 3  # between two looks at the clock
# A mask that has not changed takes microseconds, and waking the threads up to a millisecond. So
# they get work only while a step has taken more than WAKING_SECONDS plus QUICK_MASK_SECONDS a mask.
WAKING_SECONDS = 1e-3
QUICK_MASK_SECONDS = 40e-6
# A grammar is given up if its timed masks of one step take more CPU time than OVERRUN_SECONDS plus
# MASK_SECONDS a mask. A usual mask takes a hundredth of MASK_SECONDS.
MASK_SECONDS = 0.01
OVERRUN_SECONDS = 0.15


@dataclass(eq=False)
class Compiled:
    """A grammar at its start, shared by all the samples that follow it."""

    matcher: LLMatcher
    was_in_slow_step: bool = False
    is_too_slow: bool = False


class Row(NamedTuple):
    matcher: LLMatcher
    row: int
    compiled: Compiled


class MaskFiller:
    def __init__(self, timed: bool) -> None:
        """The ranks of a group must all decide alike, so theirs is not `timed`."""
        from llguidance import LLExecutor

        self._threads = LLExecutor()
        self._slow_step_seconds = SLOW_STEP_SECONDS if timed else math.inf
        # llguidance takes four fifths of the cores, up to 32.
        threads = min(max((os.cpu_count() or 1) * 4 // 5, 1), 32)
        self._at_once = MASKS_PER_THREAD * threads

    def fill(self, rows: list[Row], masks: np.ndarray) -> None:
        """Writes those rows of int32 [rows, words] whose grammar has not been given up."""
        from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

        rows = [row for row in rows if not row.compiled.is_too_slow]
        was_slow = any(row.compiled.was_in_slow_step for row in rows)
        started = time.perf_counter()
        done = 0
        while done < len(rows):
            seconds = time.perf_counter() - started
            if was_slow or seconds > self._slow_step_seconds:
                _fill_timed(rows[done:], masks)
                break
            if seconds < WAKING_SECONDS + done * QUICK_MASK_SECONDS:
                fill_next_token_bitmask(rows[done].matcher, masks, rows[done].row)
                done += 1
            else:
                some = [(matcher, row) for matcher, row, _ in rows[done : done + self._at_once]]
                fill_next_token_bitmask_par(self._threads, some, masks)
                done += len(some)
        is_slow = time.perf_counter() - started > self._slow_step_seconds
        for row in rows:
            row.compiled.was_in_slow_step = is_slow


def _fill_timed(rows: list[Row], masks: np.ndarray) -> None:
    from llguidance.numpy import fill_next_token_bitmask

    overruns: dict[Compiled, float] = defaultdict(float)
    for matcher, row, compiled in rows:
        if compiled.is_too_slow:
            continue
        started = time.thread_time()  # Other work on the machine is not the grammar's fault.
        fill_next_token_bitmask(matcher, masks, row)
        overruns[compiled] += time.thread_time() - started - MASK_SECONDS
        compiled.is_too_slow = overruns[compiled] > OVERRUN_SECONDS
