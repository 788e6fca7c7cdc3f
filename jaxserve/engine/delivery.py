"""Turns a request's state into the outputs that callers see. Text is decoded here, on demand."""

from __future__ import annotations

from functools import partial

import numpy as np

from jaxserve.core.beams import Hypothesis
from jaxserve.core.plan import NO_TOKEN_LEFT
from jaxserve.core.request import Request, Sequence
from jaxserve.logprobs import BeamLogprobs, Entry, Logprob, Logprobs, table_width
from jaxserve.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    RequestOutput,
    SamplingMask,
    WeightVersionSpan,
)
from jaxserve.sampling_params import RequestOutputKind
from jaxserve.text.codec import Codec
from jaxserve.text.grammar import Grammar
from jaxserve.text.stream import TextStream


class Delivery:
    """Builds the successive outputs of one request, and remembers what they have held.

    A delta costs only as much as its new tokens, however long the request has run.
    """

    def __init__(
        self, request: Request, request_id: str, codec: Codec | None, logprobs_mode: str
    ) -> None:
        kind = request.params.output_kind
        self.request = request
        self.request_id = request_id
        self.streams = kind is not RequestOutputKind.FINAL_ONLY
        self._delta = kind is RequestOutputKind.DELTA
        self._codec = codec if request.params.detokenize else None
        self._logprobs_mode = logprobs_mode
        empty = text_stream(self._codec, request) if self._codec else None
        self._samples = [_Sample(seq, self._codec, empty) for seq in request.sequences]
        self._prompt_ids: list[int] | None = None
        self._prompt_logprobs: Logprobs | None = None

    def has_news(self) -> bool:
        return any(sample.has_news() for sample in self._samples)

    def output(self) -> RequestOutput:
        """All there is so far or, for `DELTA`, what has come since the last call."""
        request = self.request
        if self._prompt_ids is None:
            self._prompt_ids = request.prompt.tokens.tolist()
        if self._delta:
            completions = [sample.output(True) for sample in self._samples if sample.has_news()]
        else:
            completions = [sample.output(False) for sample in self._samples]
        return RequestOutput(
            self.request_id,
            request.prompt_text,
            self._prompt_ids,
            self._prompt_scores() if request.prompt.scores else None,
            completions,
            request.finished,
            request.cached_tokens or 0,
            request.weight_version,
            self._logprobs_mode,
            request.metrics,
            request.lora_request,
        )

    def _prompt_scores(self) -> Logprobs | None:
        """The prompt's logprobs, once they are complete. Only one delta carries them."""
        if self._prompt_logprobs is not None:
            return None if self._delta else self._prompt_logprobs
        # A sample's first token proves that the step with the last of the scores was committed.
        if not any(seq.output or seq.finish_reason == "length" for seq in self.request.sequences):
            return None
        prompt = self.request.prompt
        assert prompt.scores
        token_text = self._codec.token_text if self._codec else None
        table = prompt.scores.table(prompt.length)
        self._prompt_logprobs = Logprobs(prompt.tokens, table, token_text)
        return self._prompt_logprobs


class _Sample:
    """How much of one sequence has been delivered."""

    __slots__ = ("_codec", "_cumulative_logprob", "_delivered", "_ended", "_masks", "_seq", "_text")

    def __init__(self, seq: Sequence, codec: Codec | None, empty: TextStream | None) -> None:
        self._seq = seq
        self._codec = codec
        self._text = _own_stream(seq.text, empty) if empty else None
        self._delivered = 0  # tokens
        self._ended = False  # the finish reason has been delivered
        self._cumulative_logprob = 0.0
        self._masks: list[list[int]] = []  # of a sample that is delivered whole each time

    def has_news(self) -> bool:
        seq = self._seq
        if len(seq.output) > self._delivered:
            return True
        return seq.finish_reason is not None and not self._ended

    def output(self, delta: bool) -> CompletionOutput:
        seq = self._seq
        start = self._delivered if delta else 0
        text = self._decode(delta)
        logprobs = self._logprobs(start)
        mask = self._sampling_mask(delta) if seq.request.lists_survivors else None
        self._delivered = len(seq.output)
        self._ended = seq.finish_reason is not None
        return CompletionOutput(
            seq.index,
            text,
            seq.output[start:],
            None if logprobs is None else self._cumulative_logprob,
            logprobs,
            seq.finish_reason,
            _error_text(seq) if seq.finish_reason == "error" else seq.stop_reason,
            _version_spans(seq) if self._ended else None,
            mask,
            _routed_experts(seq) if self._ended and seq.routed else None,
        )

    def _decode(self, delta: bool) -> str:
        if self._text is None:
            return ""
        seq = self._seq
        if not self._ended:
            _feed(self._text, seq.request, seq.output[self._delivered :], seq.finish_reason)
        return self._text.take() if delta else self._text.text

    def _sampling_mask(self, delta: bool) -> SamplingMask:
        rows = self._seq.survivors[self._delivered :]
        new = [np.frombuffer(row, np.int32).tolist() for row in rows]
        if delta:
            return SamplingMask(new)
        self._masks += new
        return SamplingMask(list(self._masks))

    def _logprobs(self, start: int) -> Logprobs | None:
        """The rows from `start` on. Those not yet delivered are added to the cumulative sum."""
        seq = self._seq
        top = seq.request.params.logprobs
        if top is None:
            return None
        width = table_width(top)
        # Slicing copies the bytes. A view would stop the scheduler from appending to them.
        rows = seq.logprobs[start * width * 4 :]
        table = np.frombuffer(rows, np.int32).reshape(-1, width)
        new = table[self._delivered - start :, 0].view(np.float32)
        self._cumulative_logprob += sum(new.tolist())
        token_text = self._codec.token_text if self._codec else None
        return Logprobs(seq.output[start:], table, token_text)


def _version_spans(seq: Sequence) -> list[WeightVersionSpan]:
    ends = [*seq.versions, len(seq.output)][1:]
    spans = map(WeightVersionSpan, seq.versions.values(), seq.versions, ends)
    return [span for span in spans if span.start < span.end]


def _routed_experts(seq: Sequence) -> np.ndarray:
    # With max_tokens=0 the prompt's last token has run, but has led to no token.
    return np.concatenate(seq.routed)[: seq.prompt.length + len(seq.output) - 1]


def _error_text(seq: Sequence) -> int | str | None:
    """A grammar that has failed allows no token. Its own reason says more than that."""
    if seq.stop_reason == NO_TOKEN_LEFT:
        for sample in seq.request.sequences:
            if isinstance(sample.grammar, Grammar) and sample.grammar.error:
                return f"structured_outputs cannot be enforced: {sample.grammar.error}"
    return seq.stop_reason


def beam_output(request: Request, codec: Codec | None) -> BeamSearchOutput:
    """The finished beams. A search that failed or was aborted gives one entry that says so."""
    assert request.beams
    prompt = request.prompt.tokens.tolist()
    first = request.sequences[0]
    beams = []
    if first.finish_reason in ("error", "abort"):
        failure = BeamSearchSequence(prompt, "", -np.inf, first.finish_reason, first.stop_reason)
        beams.append(failure)
    else:
        for beam in request.beams.best:
            assert beam.ending
            finish_reason, stop_reason = beam.ending
            text = ""
            if codec:
                stream = _own_stream(beam.text, text_stream(codec, request))
                _feed(stream, request, beam.output, finish_reason)
                text = stream.text
            tokens = prompt + beam.output
            logprobs = BeamLogprobs(partial(_beam_logprobs, beam, request.beam_steps))
            beams.append(
                BeamSearchSequence(tokens, text, beam.logprob, finish_reason, stop_reason, logprobs)
            )
    return BeamSearchOutput(beams, prompt, request.cached_tokens or 0, request.weight_version)


def _beam_logprobs(beam: Hypothesis, steps: list[tuple[list[int], list[float]]]) -> list[Entry]:
    """Follows a beam back through its parents. A token's logprob is what it added to the total."""
    totals = [beam.logprob]
    parent = beam.parent
    for parents, logprobs in reversed(steps[: len(beam.output) - 1]):
        totals.append(logprobs[parent])
        parent = parents[parent]
    gains = np.diff(totals[::-1], prepend=0.0).tolist()
    return [{token: Logprob(gain)} for token, gain in zip(beam.output, gains, strict=True)]


def text_stream(codec: Codec, request: Request) -> TextStream:
    params = request.params
    return TextStream(
        codec,
        request.prompt.tokens,
        stop=params.stop or (),
        skip_special_tokens=params.skip_special_tokens,
        include_stop=params.include_stop_str_in_output,
    )


def _own_stream(text: object, empty: TextStream) -> TextStream:
    """The stream in which the scheduler looks for stop strings, or else a new one."""
    return text if isinstance(text, TextStream) else empty.copy()


def _feed(text: TextStream, request: Request, tokens: list[int], reason: str | None) -> None:
    """Adds a sample's latest tokens to its text, and ends the text if the sample has ended."""
    params = request.params
    by_stop_token = reason == "stop" and tokens[-1] in request.constraints.stop_ids
    # With stop strings, the scheduler has already added every token but a stop token.
    if not params.stop:
        text.extend(tokens[:-1] if by_stop_token else tokens)
    if by_stop_token and params.include_stop_str_in_output:
        text.extend(tokens[-1:])
    if reason:
        text.finish()
