"""The experts that each cached token used, kept on the host and paged like its keys.

So a sequence that takes pages from the prefix cache, or from a sibling, finds their routing too.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.model import Routed


class RoutedExperts:
    def __init__(self, geometry: Geometry) -> None:
        model = geometry.model
        assert model.experts
        self._page_size = geometry.page_size
        # The last page takes the tokens that are not to be stored.
        shape = geometry.pages + 1, geometry.page_size, model.num_layers, model.experts.top_k
        self._pages = np.zeros(shape, np.int16)

    def record(self, plan: Plan, routed: Routed) -> Callable[[int, int, int], np.ndarray]:
        """Does to the pages what a step did on the device. Gives that step's `Result.routed`."""
        pages = self._pages
        pages[list(plan.copies)] = pages[list(plan.copies.values())]
        indices = np.asarray(routed.cache_indices)
        pages[np.divmod(indices, self._page_size)] = np.asarray(routed.experts)

        def read(draw: int, start: int, stop: int) -> np.ndarray:
            chunk = plan.draws[draw]
            columns, places = np.divmod(np.arange(start, stop), self._page_size)
            return pages[plan.page_table[chunk, columns], places]

        return read
