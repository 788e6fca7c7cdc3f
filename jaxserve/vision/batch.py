"""The images of a trainer's batch, cut and padded as the engine does it for its own tower."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxserve.core.prompt import Prompt
from jaxserve.models.towers.patches import Patches, patchify
from jaxserve.vision.config import ImageConfig


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchImages:
    """A pytree. Its shapes follow the number of distinct images of each padded size."""

    patches: tuple[Patches, ...]  # a stack of images for each size
    sources: Any  # [batch, length]: each token's row among all the images' features, or -1
    positions: Any  # [axes, batch, length]
    gain_and_offset: tuple[tuple[float, ...], ...] = field(metadata=dict(static=True))

    @property
    def normalization(self) -> np.ndarray:
        """[2, 3]: the tower's last two arguments."""
        return np.array(self.gain_and_offset, np.float32)

    @classmethod
    def of(
        cls,
        prompts: Sequence[Prompt],  # one for each row
        length: int,
        config: ImageConfig,
        sizes: Sequence[int],  # in tokens, to which an image may be padded
        axes: int,
    ) -> BatchImages:
        longest = max((prompt.length for prompt in prompts), default=0)
        if not isinstance(length, int | np.integer) or length < longest:
            raise ValueError(f"length must hold the longest prompt, of {longest}; got {length!r}")
        by_size: dict[int, dict[bytes, np.ndarray]] = {}
        for prompt in prompts:
            for image in prompt.images:
                size = min(size for size in sizes if size >= image.length)
                by_size.setdefault(size, {})[image.key] = image.payload

        stacks = []
        rows_of = {}
        first_row = 0
        for size, images in sorted(by_size.items()):
            stack = []
            for key, pixels in images.items():
                patches, order = patchify(pixels, config.tower, size)
                stack.append(patches)
                rows_of[key] = first_row + order.argsort()
                first_row += size
            stacks.append(Patches(*map(np.stack, zip(*stack, strict=True))))

        sources = np.full((len(prompts), length), -1, np.int32)
        positions = np.tile(np.arange(length, dtype=np.int32), (axes, len(prompts), 1))
        for row, prompt in enumerate(prompts):
            for image in prompt.images:
                sources[row, image.offset : image.offset + image.length] = rows_of[image.key]
            if prompt.positions is not None:
                positions[:, row] += prompt.shift
                positions[:, row, : prompt.length] = prompt.positions
        normalization = tuple(config.gain.tolist()), tuple(config.offset.tolist())
        return cls(tuple(stacks), sources, positions, normalization)
