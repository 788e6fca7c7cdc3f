"""Gets the features of a step's image tokens into the `hidden` buffer.

The scheduler knows nothing of this. A step that reaches an image finds it in the feature cache or
has it encoded, so chunking, preemption and the prefix cache need no cases for images.
"""

from __future__ import annotations

import numpy as np

from jaxserve.core.plan import ImageRun
from jaxserve.core.prompt import ImageSpan
from jaxserve.models.towers.patches import patchify
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.geometry import Geometry, bucket
from jaxserve.vision.feature_cache import FeatureCache


class ImageEncoder:
    def __init__(self, geometry: Geometry, executor: Executor) -> None:
        self._geometry = geometry
        self._executor = executor
        self.cache = FeatureCache(geometry.feature_rows)

    def gather(self, runs: list[ImageRun], offsets: np.ndarray) -> None:
        """`offsets` says where each chunk starts on the step's token axis."""
        sources = np.full(self._geometry.max_tokens, -1, np.int32)
        in_use: set[bytes] = set()  # the images that `sources` points into
        for run in runs:
            rows = self.cache.get(run.image.key)
            if rows is None:
                if self.cache.make_room(run.image.length) & in_use:
                    # The step touches more than the cache holds, so its rows are taken in parts.
                    self._executor.run("gather_features", len(sources), sources)
                    sources = np.full_like(sources, -1)
                    in_use = set()
                rows = self._encode(run.image)
            in_use.add(run.image.key)
            target = offsets[run.chunk] + run.offset
            sources[target : target + run.length] = rows[run.start : run.start + run.length]
        self._executor.run("gather_features", len(sources), sources)

    def _encode(self, image: ImageSpan) -> np.ndarray:
        geometry = self._geometry
        assert geometry.images
        size = bucket(geometry.image_buckets, image.length)
        patches, order = patchify(image.payload, geometry.images.tower, size)
        rows = self.cache.add(image.key, image.length)
        targets = np.full(size, geometry.feature_rows, np.int32)  # past the end: not written
        targets[: image.length] = rows[order]
        self._executor.run("tower", size, patches, targets)
        return rows
