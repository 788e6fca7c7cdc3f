"""All that a layer needs besides its weights, its input and its cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from jaxserve.models.rope import RopeConfig
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.backend import XLA, Backend
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.rope import Rotation

Cache = Any  # one layer's: an array for each buffer of its `CacheSpec`, or None in training


class Attend(Protocol):
    """Decides which token sees which. It must be a pytree, like `PagedAttention`."""

    def __call__(self, qkv: QKV, cache: Cache, window: int | None, /) -> tuple[jax.Array, Cache]:
        """[tokens, kv_heads, group, head_dim], and the new cache. Scale by head_dim ** -0.5.

        With a `window`, a token sees that many at most, itself included.
        """


class Recur(Protocol):
    """Decides which token follows which in a DeltaNet. A pytree, like `StatefulDelta`."""

    def __call__(self, inputs: DeltaInputs, cache: Cache, /) -> tuple[jax.Array, Cache]:
        """[tokens, value_heads * value_dim], normed and gated, and the new cache."""


class ImageFeatures(NamedTuple):
    """What the vision tower gave, to be used instead of the embeddings of placeholder tokens."""

    rows: jax.Array  # [tokens, hidden]
    is_image: jax.Array  # [tokens] bool
    deepstack: Sequence[jax.Array] = ()  # each [tokens, hidden], added after an early layer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """Passed down through the model. The engine and the trainer differ only in this.

    Only mixers need `rotations`, `attend` and `recur`, so `Context(backend)` will do elsewhere.
    """

    backend: Backend = XLA
    rotations: dict[RopeConfig, Rotation] | None = None  # from `Decoder.rotations`
    attend: Attend | None = None
    images: ImageFeatures | None = None
    adapters: jax.Array | None = None  # [tokens, adapters] bool: the LoRA that each token uses
    recur: Recur | None = None
