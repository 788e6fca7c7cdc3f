"""An image's pixels cut into the patches that the vision tower takes. NumPy, on the host.

The image may also be a pair of video frames, or one of SmolVLM's tiles. Its size is data, so
images of many sizes share one compiled program.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxserve.models.vision_spec import VisionConfig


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
    image: np.ndarray,  # [frames, height, width, 3] uint8; a still image has one frame
    config: VisionConfig,
    tokens: int,  # to pad to
) -> tuple[Patches, np.ndarray]:
    """The patches, and for each token among them its index in the image's reading order."""
    side = config.patch_size
    merge = config.merge_size
    frames = len(image)
    height = image.shape[1] // side  # in patches
    width = image.shape[2] // side

    # Sort the tokens by window.
    row, column = np.indices((height // merge, width // merge)).reshape(2, -1)
    window_size = config.window_size or max(height, width)
    window = row // window_size * width + column // window_size
    order = np.argsort(window, kind="stable")

    # Each token is a square of patches.
    corners = np.stack([row, column])[:, order, None] * merge
    within_token = np.indices((merge, merge)).reshape(2, 1, -1)
    positions = (corners + within_token).reshape(2, -1)
    count = positions.shape[1]
    grid = image.reshape(frames, height, side, width, side * 3).transpose(1, 3, 0, 2, 4)

    patches = blank_patches(config, tokens)
    patches.pixels[:count] = grid[positions[0], positions[1]].reshape(count, frames, -1)
    patches.positions[:, :count] = positions
    patches.windows[:count] = window[order].repeat(config.patches_per_token)
    return patches, order
