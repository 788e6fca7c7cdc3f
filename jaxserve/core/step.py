"""The scheduler's own record of a step: whose the chunks are, and where the results go."""

from __future__ import annotations

from array import array

import numpy as np

from jaxserve.core.pages import Lease
from jaxserve.core.plan import UNSEEN, Admission, Chunks, ImageRun, Inheritance, Plan, Scoring
from jaxserve.core.prompt import Prompt, PromptScores
from jaxserve.core.request import Request, Sequence


class Step:
    def __init__(self, budget: int) -> None:
        self.budget = budget  # tokens that may still be added
        self.unwritten: set[Prompt] = set()  # prompts whose pages this step fills
        self.promised = 0  # pages that running sequences need but have not taken yet
        self.preempted = False

        self.drawing: list[Sequence] = []  # by draw; those that follow a draft come last
        self.drafted: dict[int, range] = {}  # from a sequence's first draw, to its others
        self.constrained: list[tuple[int, int]] = []  # (draw, slot), if its mask may have changed
        self.searches: list[Request] = []  # whose beams are ranked
        self.score_destinations: list[np.ndarray] = []

        self.admissions: list[Admission] = []
        self.inheritances: list[Inheritance] = []
        self.copies: dict[int, int] = {}
        self.state_copies: dict[int, int] = {}
        self.frame_copies: dict[int, int] = {}
        self.frames: np.ndarray | None = None
        self._chunks: list[int] = []  # the fields of `Chunks`, one chunk after another
        self._tokens: list[int] = []
        self._draft_tokens: list[int] = []
        self._pages: list[array[int]] = []
        self._draws: list[int] = []
        self._scorings: list[Scoring] = []
        self._images: list[ImageRun] = []
        self._positions: dict[int, np.ndarray] = {}
        self._shifts: dict[int, int] = {}
        self._shareable: dict[int, int] = {}

    @property
    def is_empty(self) -> bool:
        return not self._pages

    @property
    def chunk_count(self) -> int:
        return len(self._pages)

    @property
    def token_count(self) -> int:
        """Drafts are not counted."""
        return len(self._tokens)

    @property
    def draft_count(self) -> int:
        return len(self._draft_tokens)

    def add_admission(self, seq: Sequence, adapter_number: int, drafts: bool) -> None:
        assert seq.lease and seq.slot is not None
        admission = Admission(
            slot=seq.slot,
            params=seq.request.params,
            random_key=seq.random_key,
            prompt_length=seq.prompt.length,
            is_beam=seq.request.beams is not None,
            pages=np.array(seq.lease.pages, np.int32),
            family=seq.prompt.family if drafts else 0,
            adapter=seq.prompt.adapter,
            adapter_number=adapter_number,
        )
        self.admissions.append(admission)

    def add_chunk(self, seq: Sequence, lease: Lease, stop: int, draws: bool) -> None:
        """Adds the sequence's tokens from `computed` to `stop`. With `draws`, a new one follows."""
        chunk = len(self._pages)
        start = seq.computed
        slot = seq.slot
        assert slot is not None
        self._chunks += slot, start, stop, seq.borrowed
        self._pages.append(lease.pages)
        self.budget -= stop - start
        if draws and seq.in_flight and stop - start == 1:
            self._tokens.append(UNSEEN)  # as `seq.tokens` would give, but this is the usual case
        else:
            self._tokens += seq.tokens(start, stop)
        if seq.prompt.shift:
            self._shifts[chunk] = seq.prompt.shift
        if seq.request.beams:
            self._shareable[chunk] = seq.request.beams.common_pages
        if draws:
            if seq.is_constrained:
                self.constrained.append((len(self.drawing), slot))
            self.drawing.append(seq)
            self._draws.append(chunk)

    def is_decoding(self, draw: int) -> bool:
        """Whether the draw's chunk is one token, which the sequence drew itself."""
        first = len(Chunks._fields) * self._draws[draw]
        start, stop = self._chunks[first + 1 : first + 3]
        return stop - start == 1 and start >= self.drawing[draw].prompt.length

    def add_drafts(self, draw: int, count: int) -> None:
        """Adds drafts to the end of a decoding chunk, each with a draw. Draws must go in order."""
        seq = self.drawing[draw]
        is_unseen = seq.in_flight > 1  # One is this step's own.
        unseen = range(UNSEEN - 1, UNSEEN - 1 - count, -1)
        self._draft_tokens += unseen if is_unseen else seq.drafts[:count]
        self.drafted[draw] = range(len(self.drawing), len(self.drawing) + count)
        self.drawing += [seq] * count
        self._draws += [self._draws[draw]] * count
        seq.drafts_in_flight += count

    def add_prompt_inputs(self, prompt: Prompt, start: int, stop: int) -> None:
        """Adds the images, positions and scores of the latest chunk, which begins in its prompt."""
        chunk = len(self._pages) - 1
        if prompt.positions is not None:
            self._positions[chunk] = prompt.positions[:, start:stop]
        for image in prompt.images:
            first = max(start, image.offset)
            length = min(stop, image.offset + image.length) - first
            if length > 0:
                run = ImageRun(chunk, first - start, image, first - image.offset, length)
                self._images.append(run)
        if prompt.scores:
            self._add_scoring(prompt.scores, prompt.tokens[: stop + 1], chunk, start)

    def _add_scoring(
        self, scores: PromptScores, tokens: np.ndarray, chunk: int, start: int
    ) -> None:
        first = scores.planned
        if first < len(tokens):
            offset = first - 1 - start
            scoring = Scoring(chunk, offset, tokens[first:], scores.top, scores.temperature)
            self._scorings.append(scoring)
            self.score_destinations += scores.plan(len(tokens))

    def to_plan(self) -> Plan:
        chunks = Chunks(*_int32(self._chunks).reshape(len(self._pages), -1).T)
        tokens = _int32(self._tokens)
        draws = _int32(self._draws)
        drafts = np.zeros(len(self._pages), np.int32)
        if self._draft_tokens:
            owners = draws[-self.draft_count :]
            ends = (chunks.stops - chunks.starts).cumsum()
            tokens = np.insert(tokens, ends[owners], self._draft_tokens)
            np.add.at(drafts, owners, 1)
            chunks.stops[:] += drafts
        row_bytes = 4 * max(map(len, self._pages))
        rows = b"".join([pages.tobytes().ljust(row_bytes, b"\0") for pages in self._pages])
        return Plan(
            chunks=chunks,
            tokens=tokens,
            page_table=np.frombuffer(rows, np.int32).reshape(len(self._pages), -1),
            draws=draws,
            drafts=drafts,
            admissions=self.admissions,
            inheritances=self.inheritances,
            copies=self.copies,
            state_copies=self.state_copies,
            frame_copies=self.frame_copies,
            frames=self.frames,
            scorings=self._scorings,
            images=self._images,
            positions=self._positions,
            shifts=self._shifts,
            shareable=self._shareable,
        )


def _int32(values: list[int]) -> np.ndarray:
    return np.frombuffer(array("i", values), np.int32)  # quicker than `np.array`
