"""Takes a step's draws through the sampler's stages. The host picks them: the device never asks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxserve.core.constraints import EDITS_PER_ROW
from jaxserve.core.plan import Chunk
from jaxserve.core.request import Request
from jaxserve.models.sharding import to_devices
from jaxserve.ops.sampling.draw import SHORTLIST
from jaxserve.ops.sampling.logits import Logits
from jaxserve.runtime.batch import page_table
from jaxserve.runtime.executor import Programs
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.layouts import BEAM_DEPTH, BURST_TOP, beams_layout, draws_layout
from jaxserve.runtime.programs.sampler import has_penalties


def fits_burst(request: Request) -> bool:
    """Whether the stages in the burst program are all that this request needs."""
    params = request.params
    if request.beams:
        return not params.stop and params.n + len(request.constraints.stop_ids) <= BEAM_DEPTH
    return not (
        (params.logprobs or 0) > BURST_TOP
        or params.top_k > SHORTLIST
        or params.logits_processors
        or params.structured_outputs
    )


@dataclass
class Drawn:
    """Arrays that the device may still be computing."""

    tokens: jax.Array  # [rows], or from a burst [rows, steps]
    logprobs: jax.Array | None = None  # likewise, with a last axis for the table's width
    candidates: jax.Array | None = None
    rankings: jax.Array | None = None
    errors: dict[int, str] = field(default_factory=dict)


class Draws:
    """The chunks of one step that are followed by a token."""

    def __init__(
        self,
        geometry: Geometry,
        programs: Programs,
        chunks: Sequence[Chunk],
        rows: np.ndarray,
        size: int,
    ) -> None:
        """`rows` says where each chunk's last hidden state will lie."""
        self.geometry, self.programs, self.chunks = geometry, programs, chunks
        self.sequences = [chunk.sequence for chunk in chunks]
        self.params = params = [seq.request.params for seq in self.sequences]
        self.size, count = size, len(chunks)
        self.errors: dict[int, str] = {}

        self.packed: Any
        self.packed, self.rows = draws_layout(self.size).new()
        fields = self.rows
        fields.hidden_row[:count] = rows
        fields.latest[:count] = [chunk.tokens[-1] for chunk in chunks]
        fields.position[:count] = [chunk.stop for chunk in chunks]
        fields.prompt_length[:count] = [seq.prompt.length for seq in self.sequences]
        fields.detail[:count] = [0 if p.logprobs is None else 1 + (p.logprobs > 0) for p in params]
        fields.repetition[:] = [p.repetition_penalty for p in params] + [1] * (size - count)
        fields.presence[:count] = [p.presence_penalty for p in params]
        fields.frequency[:count] = [p.frequency_penalty for p in params]
        fields.key[:count] = [seq.random_key for seq in self.sequences]
        fields.temperature[:count] = [p.temperature for p in params]
        fields.top_k[:count] = [p.top_k for p in params]
        fields.top_p[:count] = [p.top_p for p in params]
        fields.min_p_reach[:count] = [
            -p.temperature * math.log(p.min_p) if p.min_p else math.inf for p in params
        ]
        # Greedy rows, and padding, are not filtered, and report logprobs at temperature 1.
        fields.greedy[:] = greedy = fields.temperature == 0
        fields.temperature[greedy] = fields.top_p[greedy] = 1
        fields.top_k[greedy], fields.min_p_reach[greedy] = 0, math.inf

    def burst(self, packed_tokens: np.ndarray) -> Drawn:
        """Launches the model and the sampler together, for several steps."""
        edits = next(self._edit_rounds(), None)
        edits = self._no_edits() if edits is None else edits
        packed_beams, beams = beams_layout(self.size).new()
        beams.first[:], beams.stops[:] = np.arange(self.size), -1
        for row, seq in enumerate(self.sequences):
            if seq.index == 0 and (search := seq.request.beams):
                rows, stops = slice(row, row + search.width), [*seq.request.constraints.stop_ids]
                beams.is_beam[rows], beams.first[rows] = 1, row
                beams.logprob[rows], beams.stops[rows, : len(stops)] = search.logprobs, stops
        inputs = packed_tokens, self.packed, packed_beams, edits
        self.programs.buffers["drawn"], tokens, logprobs, rankings = self._run("burst", *inputs)
        return Drawn(
            tokens,
            logprobs if self.rows.detail.any() else None,
            rankings=rankings if beams.is_beam.any() else None,
        )

    def launch(self) -> Drawn:
        """Launches the stages that follow the forward program."""
        self.packed = to_devices(self.packed, self.programs.sharding)  # once, for all of them
        raw, reach = self._run("head", self.packed)
        logits = self._process(self._mask(self._penalize(self._edit(raw))))
        reach = self._filter(logits, reach)
        tokens = self.programs.buffers["drawn"] = self._run("draw", logits, self.packed, reach)
        drawn = Drawn(tokens, errors=self.errors)
        if detail := self.rows.detail.max():
            top = self.geometry.max_logprobs if detail > 1 else 0
            source = logits if self.geometry.logprobs_mode == "processed_logprobs" else raw
            drawn.logprobs = self._run(f"report_top{top}", source, self.packed, reach)
        if any(seq.request.beams for seq in self.sequences):
            drawn.candidates = self._run("candidates", raw, logits)
        return drawn

    def _run(self, name: str, *inputs: object) -> Any:
        return self.programs.run(name, self.size, *inputs)

    def _edit(self, logits: Logits) -> Logits:
        """Bad words, logit biases and min_tokens."""
        for edits in self._edit_rounds():
            logits = self._run("edit", logits, self.packed, edits)
        return logits

    def _no_edits(self) -> np.ndarray:
        return np.full((self.size, EDITS_PER_ROW, 3), self.geometry.padded_vocab, np.int32)

    def _edit_rounds(self) -> Iterator[np.ndarray]:
        lists = {
            row: seq.request.constraints.edits(seq.output, chunk.stop - seq.prompt.length)
            for row, (seq, chunk) in enumerate(zip(self.sequences, self.chunks, strict=True))
            if seq.request.constraints.has_edits
        }
        for start in range(0, max(map(len, lists.values()), default=0), EDITS_PER_ROW):
            edits = self._no_edits()
            for row, listed in lists.items():
                part = listed[start : start + EDITS_PER_ROW]
                edits[row, : len(part)] = part
            yield edits

    def _penalize(self, logits: Logits) -> Logits:
        if not has_penalties(self.rows):
            return logits
        table = np.zeros((self.size, self.geometry.table_width), np.int32)
        held = page_table(self.chunks)
        table[: len(held), : held.shape[1]] = held
        return self._run("penalize", logits, self.packed, table)

    def _mask(self, logits: Logits) -> Logits:
        """Allowed tokens and structured outputs."""
        masked = [
            (row, seq)
            for row, seq in enumerate(self.sequences)
            if seq.grammar or seq.request.constraints.mask is not None
        ]
        if not masked:
            return logits
        words = np.full((self.size, self.geometry.padded_vocab // 32), 2**32 - 1, np.uint32)
        for row, seq in masked:
            try:
                by_grammar = seq.grammar.mask() if seq.grammar else None
                for mask in (seq.request.constraints.mask, by_grammar):
                    if mask is not None:
                        words[row, : len(mask)] &= mask
            except Exception as error:
                self.errors[row] = f"structured_outputs failed: {error}"
        return self._run("mask", logits, words)

    def _process(self, logits: Logits) -> Logits:
        """The slow path: waits for the logits, and hands them to the caller's functions."""
        if not any(p.logits_processors for p in self.params):
            return logits
        blocks, vocab = np.array(logits.values), self.geometry.model.vocab_size
        for row, (seq, params) in enumerate(zip(self.sequences, self.params, strict=True)):
            values = blocks[row].reshape(-1)[:vocab]
            try:
                for processor in params.logits_processors or ():
                    result = np.asarray(processor(list(seq.output), values.copy()), np.float32)
                    if result.shape != values.shape:
                        raise ValueError(f"it must return shape {values.shape}, not {result.shape}")
                    values[:] = result
            except Exception as error:
                self.errors[row] = f"a logits processor raised {type(error).__name__}: {error}"
        return Logits(
            *(to_devices(x, self.programs.sharding) for x in (blocks, blocks.max(axis=-1)))
        )

    def _filter(self, logits: Logits, reach: jax.Array) -> jax.Array:
        """Top-k, then top-p. Which method serves a row depends on that row alone."""
        k, p = self.rows.top_k, self.rows.top_p
        short = (k > 0) & (k <= SHORTLIST)
        if short.any():
            reach = self._run("shortlist", logits, self.packed)
        for goal in (np.where(k > SHORTLIST, k, 1), np.where(short, 1, p)):
            if (goal != 1).any():
                reach = self._run("search", logits, self.packed, reach, goal.astype(np.float32))
        return reach
