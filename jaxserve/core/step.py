"""The scheduler's own record of a step: whose the chunks are, and where the results go."""

from __future__ import annotations

from array import array

import numpy as np

from jaxserve.core.plan import Admission, Chunks, ImageRun, Inheritance, Plan, Scoring
from jaxserve.core.prompt import Prompt, PromptScores
from jaxserve.core.request import Request, Sequence


class Step:
    def __init__(self, budget: int) -> None:
        self.budget = budget  # tokens that may still be added
        self.unwritten: set[Prompt] = set()  # prompts whose pages this step fills
        self.promised = 0  # pages that running sequences need but have not taken yet
        self.preempted = False

        self.drawing: list[Sequence] = []  # by draw
        self.constrained: list[tuple[int, int]] = []  # (draw, slot), if its mask may have changed
        self.searches: list[Request] = []  # whose beams are ranked
        self.score_destinations: list[np.ndarray] = []

        self.admissions: list[Admission] = []
        self.inheritances: list[Inheritance] = []
        self.copies: dict[int, int] = {}
        self._chunks: list[int] = []  # the fields of `Chunks`, one chunk after another
        self._tokens: list[int] = []
        self._pages: list[array[int]] = []
        self._draws: list[int] = []
        self._scorings: list[Scoring] = []
        self._images: list[ImageRun] = []
        self._positions: dict[int, np.ndarray] = {}

    @property
    def is_empty(self) -> bool:
        return not self._pages

    def add_chunk(self, seq: Sequence, start: int, stop: int, stored: int) -> None:
        assert seq.lease and seq.slot is not None
        pages = seq.lease.pages
        search = seq.request.beams
        shareable = search.common_pages if search else len(pages)
        self._chunks += seq.slot, start, stop, stored, shareable, seq.prompt.shift
        self._tokens += seq.tokens(start, stop)
        self._pages.append(pages)
        self.budget -= stop - start

    def add_draw(self, seq: Sequence) -> None:
        """Has a new token follow the latest chunk."""
        if seq.is_constrained:
            assert seq.slot is not None
            self.constrained.append((len(self.drawing), seq.slot))
        self.drawing.append(seq)
        self._draws.append(len(self._pages) - 1)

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
            self._scorings.append(Scoring(chunk, first - 1 - start, tokens[first:], scores.top))
            self.score_destinations += scores.plan(len(tokens))

    def to_plan(self) -> Plan:
        fields = np.array(self._chunks, np.int32).reshape(len(self._pages), -1).T
        row_bytes = 4 * max(map(len, self._pages))
        rows = b"".join([pages.tobytes().ljust(row_bytes, b"\0") for pages in self._pages])
        return Plan(
            chunks=Chunks(*fields),
            tokens=np.array(self._tokens, np.int32),
            page_table=np.frombuffer(rows, np.int32).reshape(len(self._pages), -1),
            draws=np.array(self._draws, np.int32),
            admissions=self.admissions,
            inheritances=self.inheritances,
            copies=self.copies,
            scorings=self._scorings,
            images=self._images,
            positions=self._positions,
        )
