"""How many tokens a step takes, when some sequences are decoding and prompts are waiting."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from jaxserve.core.request import Sequence
from jaxserve.sampling_params import RequestOutputKind

# While a stream is decoding, a step takes about this many prompt tokens, so that the stream does
# not stall. That is enough to keep a GPU's matrix units busy.
STREAMING_PREFILL = 512
# A longer queue of prompts is worked off faster, this share of it at each step.
BACKLOG_SHARE = 1 / 4
# Padding of more tokens than this costs more than leaving the end of a prompt to the next step.
MAX_PADDING = 32


def token_budget(sizes: tuple[int, ...], decoding: int, backlog: int, has_stream: bool) -> int:
    """One of `sizes`, to which the device pads its steps."""
    prefill = max(STREAMING_PREFILL, backlog * BACKLOG_SHARE) if has_stream else backlog
    wanted = min(decoding + prefill, sizes[-1])
    index = bisect.bisect_left(sizes, wanted)
    if has_stream or index == 0 or sizes[index] - wanted <= MAX_PADDING:
        return sizes[index]
    # The next step runs anyway for those that decode, and can take the rest.
    smaller = sizes[index - 1]
    return smaller if smaller > decoding + MAX_PADDING else sizes[index]


def step_budget(
    sizes: tuple[int, ...], running: dict[Sequence, None], waiting_tokens: Iterable[int]
) -> int:
    """`running` is oldest first. `waiting_tokens` is read only as far as it matters."""
    most = sizes[-1]
    oldest = next(iter(running), None)
    if oldest is None or oldest.computed < oldest.prompt.length:
        return most
    youngest = next(reversed(running))
    backlog = max(youngest.length - youngest.computed - 1, 0)
    for tokens in waiting_tokens:
        backlog += tokens
        if backlog > most / BACKLOG_SHARE:
            break
    if not backlog:
        return most
    return token_budget(sizes, len(running), backlog, any(map(_is_decoding_stream, running)))


def _is_decoding_stream(seq: Sequence) -> bool:
    is_stream = seq.request.params.output_kind is not RequestOutputKind.FINAL_ONLY
    return is_stream and seq.computed >= seq.prompt.length
