"""What a step must do for a beam search, besides drawing for each beam."""

from __future__ import annotations

from jaxserve.core.beams import device_can_choose
from jaxserve.core.plan import UNSEEN, Inheritance
from jaxserve.core.request import Request
from jaxserve.core.step import Step


def rank_when_complete(request: Request, step: Step) -> None:
    """Counts a beam's draw. Under a small budget a search's draws take several steps."""
    search = request.beams
    assert search
    search.drawn += 1
    if search.drawn == search.width:
        search.drawn = 0
        search.must_inherit = True
        step.searches.append(request)
        for beam in request.sequences:
            beam.in_flight += 1


def inherit(request: Request, step: Step) -> bool:
    """Has the beams take over their parents' histories. False if they must wait instead."""
    search = request.beams
    assert search
    if not search.must_inherit:
        return True
    beams = request.sequences
    is_unseen = beams[0].in_flight > 0
    if is_unseen and not device_can_choose(request.stop_rule):
        return False
    search.must_inherit = False
    for index, beam in enumerate(beams):
        parent = UNSEEN if is_unseen else beams[search.parents[index]].slot
        assert beam.slot is not None and parent is not None
        step.inheritances.append(Inheritance(beam.slot, parent, beam.computed))
    return True
