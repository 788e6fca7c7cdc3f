"""A tile's pixels cut into the patches that the vision tower takes. NumPy, on the host.

A tile is what the tower sees at once: an image or a pair of video frames for Qwen, and one square
of an image for SmolVLM. Its size is data, so tiles of many sizes share one compiled program.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxserve.models.towers.config import VisionConfig


class Patches(NamedTuple):
    """The patches of one token lie together, and so do the tokens of one window."""

    pixels: Any  # [patches, frames, patch_size * patch_size * 3] uint8
    positions: Any  # [2, patches] int32: row and column
    windows: Any  # [patches] int32, -1 for padding


def blank_patches(config: VisionConfig, tokens: int) -> Patches:
    count = tokens * config.patches_per_token
    return Patches(
        pixels=np.zeros((count, config.frames_per_patch, config.patch_size**2 * 3), np.uint8),
        positions=np.zeros((2, count), np.int32),
        windows=np.full(count, -1, np.int32),
    )


def patchify(
    tile: np.ndarray,  # [frames, height, width, 3] uint8; a still image has one frame
    config: VisionConfig,
    tokens: int,  # to pad to
) -> tuple[Patches, np.ndarray]:
    """The patches, and for each token among them its place in the tile's reading order."""
    side, merge = config.patch_size, config.merge_size
    frames, height, width = len(tile), tile.shape[1] // side, tile.shape[2] // side

    row, column = np.indices((height // merge, width // merge)).reshape(2, -1)
    window_size = config.window_size or max(height, width)
    window = row // window_size * width + column // window_size
    order = np.argsort(window, kind="stable")

    within = np.indices((merge, merge)).reshape(2, 1, -1)
    positions = (np.stack([row, column])[:, order, None] * merge + within).reshape(2, -1)
    count = positions.shape[1]
    grid = tile.reshape(frames, height, side, width, side * 3).transpose(1, 3, 0, 2, 4)

    patches = blank_patches(config, tokens)
    patches.pixels[:count] = grid[positions[0], positions[1]].reshape(count, frames, -1)
    patches.positions[:, :count] = positions
    patches.windows[:count] = window[order].repeat(merge * merge)
    return patches, order
