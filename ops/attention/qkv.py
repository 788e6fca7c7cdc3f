"""Queries, keys and values as their projection gives them, before the norms and the rotation."""

from typing import NamedTuple

import jax

from jaxserve.ops.exact import xla
from jaxserve.ops.norm import Norm, rms_norm
from jaxserve.ops.rope import Rotation, rotate


class QKV(NamedTuple):
    """The steps left to do travel with the array, so that one kernel can do them all."""

    fused: jax.Array  # [tokens, kv_heads, group + 2, head_dim]: queries, then the key and the value
    rotation: Rotation
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    def split(self, exact: bool = False) -> tuple[jax.Array, jax.Array, jax.Array]:
        """q [tokens, kv_heads, group, head_dim], and k and v [tokens, kv_heads, head_dim]."""
        q = self.fused[:, :, :-2]
        k = self.fused[:, :, -2]
        v = self.fused[:, :, -1]
        norm, turn = (xla.rms_norm, xla.rotate) if exact else (rms_norm, rotate)
        if self.q_norm is not None:
            q = norm(q, self.q_norm)
        if self.k_norm is not None:
            k = norm(k, self.k_norm)
        return turn(q, self.rotation), turn(k, self.rotation), v
