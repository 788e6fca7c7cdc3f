"""Mixers: the part of a layer that lets a token see the tokens before it."""

import jax
from flax import nnx

from jaxserve.models.context import Cache, Context
from jaxserve.models.linear import Linear
from jaxserve.models.norms import RMSNorm
from jaxserve.models.spec import AttentionSpec
from jaxserve.ops.attention.qkv import QKV


class Attention(nnx.Module):
    def __init__(self, name: str, spec: AttentionSpec, width: int, shards: int) -> None:
        head_dim = spec.head_dim
        q_width = spec.num_heads * head_dim
        kv_width = spec.num_kv_heads * head_dim
        kv_heads = spec.stored_kv_heads(shards)
        group = spec.num_heads // kv_heads
        copies = kv_heads // spec.num_kv_heads

        self.rope = spec.rope
        self.window = spec.window
        self.heads = (group + 2, head_dim)
        # Each KV head lies beside its own queries, so that a device can take whole heads.
        self.qkv = Linear.fused(
            {f"{name}.q_proj": q_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width},
            inputs=width,
            outputs=(kv_heads, (group + 2) * head_dim),
            bias=spec.qkv_bias,
            axis=1,
            shard_axis=0,
            repeats=(1, copies, copies),
        )
        norm = spec.qk_norm
        assert norm or spec.query_gain == 1
        self.q_norm = RMSNorm(f"{name}.q_norm", head_dim, norm, spec.query_gain) if norm else None
        self.k_norm = RMSNorm(f"{name}.k_norm", head_dim, norm) if norm else None
        self.output = Linear.stored(
            f"{name}.o_proj", q_width, width, spec.output_bias, shard_axis=1
        )

    @jax.jit  # Layers of the same structure are traced and lowered once for all.
    def __call__(
        self,
        x: jax.Array,
        norm: RMSNorm,
        cache: Cache,
        context: Context,
        result_norm: RMSNorm | None,
    ) -> tuple[jax.Array, Cache]:
        """`x + result_norm(attention(norm(x)))` for x [tokens, hidden], and the new cache."""
        assert context.rotations is not None and context.attend is not None
        qkv = QKV(
            self.qkv(x, context, norm=norm).reshape(len(x), -1, *self.heads),
            context.rotations[self.rope],
            q_norm=None if self.q_norm is None else self.q_norm.operands,
            k_norm=None if self.k_norm is None else self.k_norm.operands,
        )
        mixed, cache = context.attend(qkv, cache, self.window)
        return self.output.add_to(x, mixed.reshape(len(x), -1), context, result_norm), cache
