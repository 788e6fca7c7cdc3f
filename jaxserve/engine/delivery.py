"""Turns a request's state into the outputs that callers see. Text is decoded here, on demand."""

from __future__ import annotations

import numpy as np

from jaxserve.core.request import Request, Sequence, Text
from jaxserve.engine.intake import text_stream
from jaxserve.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprobs,
    RequestOutput,
    table_width,
)
from jaxserve.text.codec import Codec


def request_output(request: Request, codec: Codec | None, mode: str, delta: bool) -> RequestOutput:
    """All there is so far or, with `delta`, what has come since the last call."""
    codec = codec if request.params.detokenize else None
    prompt, samples = request.prompt, request.sequences
    if delta:
        samples = [seq for seq in samples if _has_news(seq)]
    scores = None
    # A sample's first token proves that the step with the last of the scores was committed.
    complete = any(seq.output or seq.finish_reason == "length" for seq in request.sequences)
    if prompt.scores and complete and not (delta and request.prompt_delivered):
        table = prompt.scores.table(prompt.length)
        scores = Logprobs(prompt.tokens, table, codec.token_text if codec else None)
        request.prompt_delivered = True
    if request.prompt_ids is None:
        request.prompt_ids = prompt.tokens.tolist()
    return RequestOutput(
        request.id,
        request.prompt_text,
        request.prompt_ids,
        scores,
        [_completion(seq, codec, delta) for seq in samples],
        request.finished,
        request.cached_tokens or 0,
        request.weight_version,
        mode,
    )


def beam_output(request: Request, codec: Codec | None) -> BeamSearchOutput:
    """The finished beams. A search that failed or was aborted gives one entry that says so."""
    assert request.beams
    prompt, first, beams = request.prompt.tokens.tolist(), request.sequences[0], []
    if first.finish_reason in ("error", "abort"):
        beams.append(
            BeamSearchSequence(prompt, "", -np.inf, first.finish_reason, first.stop_reason)
        )
    else:
        for beam in request.beams.best:
            assert beam.ending
            text = ""
            if codec:
                stream = beam.text or text_stream(codec, request)
                text = _decode(request, stream, beam.output, 0, beam.ending[0])
            beams.append(BeamSearchSequence(prompt + beam.output, text, beam.logprob, *beam.ending))
    return BeamSearchOutput(beams, prompt, request.cached_tokens or 0, request.weight_version)


def _has_news(seq: Sequence) -> bool:
    tokens, _, ended = seq.delivered
    return len(seq.output) > tokens or (seq.finish_reason is not None and not ended)


def _completion(seq: Sequence, codec: Codec | None, delta: bool) -> CompletionOutput:
    request, text = seq.request, ""
    seen, _, ended = seq.delivered
    if codec:
        seq.text = seq.text or text_stream(codec, request)
        text = (
            seq.text.text
            if ended
            else _decode(request, seq.text, seq.output, seen, seq.finish_reason)
        )
    first, characters, _ = seq.delivered if delta else (0, 0, False)
    seq.delivered = len(seq.output), len(text), seq.finish_reason is not None
    tokens, logprobs, total = seq.output[first:], None, None
    if (top := request.params.logprobs) is not None:
        table = np.frombuffer(seq.logprobs, np.int32).reshape(-1, table_width(top))
        total = float(table[:, 0].view(np.float32).sum(dtype=np.float64))
        logprobs = Logprobs(list(tokens), table[first:].copy(), codec.token_text if codec else None)
    return CompletionOutput(
        seq.index, text[characters:], tokens, total, logprobs, seq.finish_reason, seq.stop_reason
    )


def _decode(request: Request, text: Text, output: list[int], seen: int, reason: str | None) -> str:
    """Brings a text that has seen `seen` tokens up to date. One with stop strings already is."""
    params = request.params
    by_token = reason == "stop" and output[-1] in request.constraints.stop_ids
    if not params.stop:
        text.extend(output[seen : len(output) - by_token])
    if by_token and params.include_stop_str_in_output:
        text.extend(output[-1:])
    if reason:
        text.finish()
    return text.text
