"""What a step tells the layers that have a recurrent state.

A state is one row of each of a layer's buffers, so copying that row forks it. Its matrix is written
only when a page of tokens is complete and certain. Later tokens are kept as inputs, by position.
So after a run, the next may start anywhere from the last page boundary at or before
`start + certain` up to `start + count`.
"""

from typing import Any, NamedTuple

MOST_UNCERTAIN = 15  # tokens at the end of a run


class Runs(NamedTuple):
    """Runs of adjacent tokens, one for each sequence in the step. Every field is int32 [rows].

    They are in the order of the token axis. Padding is all zeros, comes last and changes no state.
    """

    states: Any  # the row of the buffers; no two runs have the same
    tokens: Any  # the first, on the packed token axis
    counts: Any
    starts: Any  # the position of the first token; at 0 the state is empty, whatever the row holds
    certain: Any  # leading tokens that are never taken back, at least one; the rest are drafts
