"""Mixers: the part of a layer that lets a token see the tokens before it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.models import layout
from jaxserve.models.context import Cache, Context
from jaxserve.models.linear import Linear
from jaxserve.models.norms import RMSNorm
from jaxserve.models.spec import AttentionSpec, DeltaNetSpec
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.gate import gated
from jaxserve.ops.norm import Norm
from jaxserve.ops.rope import Rotation


class Attention(nnx.Module):
    def __init__(self, name: str, spec: AttentionSpec, width: int, shards: int) -> None:
        head_dim = spec.head_dim
        q_width = spec.num_heads * head_dim
        per_query = 2 if spec.has_gate else 1
        kv_width = spec.num_kv_heads * head_dim
        kv_heads = spec.stored_kv_heads(shards)
        group = spec.num_heads // kv_heads
        copies = kv_heads // spec.num_kv_heads

        self.rope = spec.rope
        self.window = spec.window
        self.has_gate = spec.has_gate
        self.heads = (per_query * group + 2, head_dim)
        # Each KV head lies beside its own queries, so that a device can take whole heads.
        self.qkv = Linear.fused(
            {
                f"{name}.q_proj": per_query * q_width,
                f"{name}.k_proj": kv_width,
                f"{name}.v_proj": kv_width,
            },
            inputs=width,
            outputs=(kv_heads, (per_query * group + 2) * head_dim),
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

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.output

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
        heads = self.qkv(x, context, norm=norm).reshape(len(x), -1, *self.heads)
        gates = None
        if self.has_gate:  # Each query is followed by its gate.
            gates = heads[:, :, 1:-2:2]
            heads = jnp.concatenate([heads[:, :, :-2:2], heads[:, :, -2:]], axis=2)
        qkv = QKV(
            heads,
            context.rotations[self.rope],
            q_norm=None if self.q_norm is None else self.q_norm.operands,
            k_norm=None if self.k_norm is None else self.k_norm.operands,
        )
        mixed, cache = context.attend(_with_whole_rotation(qkv), cache, self.window)
        if gates is not None:
            mixed = gated(mixed, gates, jax.nn.sigmoid)
        return self.output.add_to(x, mixed.reshape(len(x), -1), context, result_norm), cache


def _with_whole_rotation(qkv: QKV) -> QKV:
    """Restates a rotation of a head's first features as the kernels' rotation of a whole head.

    That pairs each feature with the one half a head on. So the features of queries and keys are
    put in that order, which changes no score, and the pairs that should not turn get no angle.
    """
    turned = qkv.rotation.cos.shape[1]
    half = qkv.fused.shape[-1] // 2
    if turned == half:
        return qkv

    def reordered(x: jax.Array) -> jax.Array:
        first, second, plain, rest = jnp.split(x, [turned, 2 * turned, turned + half], axis=-1)
        return jnp.concatenate([first, plain, second, rest], axis=-1)

    def reordered_norm(norm: Norm | None) -> Norm | None:
        return None if norm is None else Norm(reordered(norm.scale), norm.eps)

    queries_and_key, value = jnp.split(qkv.fused, [qkv.fused.shape[2] - 1], axis=2)
    padding = (0, 0), (0, half - turned)
    cos = jnp.pad(qkv.rotation.cos, padding, constant_values=1)
    return QKV(
        jnp.concatenate([reordered(queries_and_key), value], axis=2),
        Rotation(cos, jnp.pad(qkv.rotation.sin, padding)),
        reordered_norm(qkv.q_norm),
        reordered_norm(qkv.k_norm),
    )


class DeltaNet(nnx.Module):
    """Gated DeltaNet; `ops.delta.rule` has its maths. Each device has whole key heads."""

    def __init__(self, name: str, spec: DeltaNetSpec, width: int) -> None:
        heads = spec.value_heads
        values = heads * spec.value_dim
        channels = sum(spec.qkv_widths)

        def side_by_side(modules: dict[str, int]) -> Linear:
            outputs = spec.key_heads, sum(modules.values()) // spec.key_heads
            return Linear.fused(modules, width, outputs, bias=False, axis=1, shard_axis=0)

        self.qkvz = side_by_side({f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": values})
        self.gates = side_by_side({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads})
        self.taps = layout.fused(
            {f"{name}.conv1d.weight": (channels, 1, spec.conv_width)},
            (spec.key_heads, spec.conv_width, channels // spec.key_heads),
            axis=1,
            shard_axis=0,
        )
        _by_key_head(self.qkvz.weight, spec.qkv_widths)
        _by_key_head(self.taps, spec.qkv_widths, columns_first=True)
        self.log_rates = layout.stored(f"{name}.A_log", (heads,), shard_axis=0)
        self.decay_bias = layout.stored(f"{name}.dt_bias", (heads,), shard_axis=0)
        self.head_norm = RMSNorm(f"{name}.norm", spec.value_dim, spec.norm)
        self.output = Linear.stored(f"{name}.out_proj", values, width, bias=False, shard_axis=1)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkvz, self.gates, self.output

    @jax.jit  # Layers of the same structure are traced and lowered once for all.
    def __call__(
        self,
        x: jax.Array,
        norm: RMSNorm,
        cache: Cache,
        context: Context,
        result_norm: RMSNorm | None,
    ) -> tuple[jax.Array, Cache]:
        """`x + result_norm(delta_net(norm(x)))` for x [tokens, hidden], and the new cache."""
        assert context.recur is not None
        taps = self.taps.get_value()
        inputs = DeltaInputs(
            projected=self.qkvz(x, context, norm=norm).reshape(len(x), len(taps), -1),
            logits=self.gates(x, context, norm=norm).reshape(len(x), len(taps), 2, -1),
            taps=taps,
            log_rates=self.log_rates.get_value(),
            decay_bias=self.decay_bias.get_value(),
            norm=self.head_norm.operands,
        )
        mixed, cache = context.recur(inputs, cache)
        return self.output.add_to(x, mixed, context, result_norm), cache


def _by_key_head(
    weight: nnx.Param[Any], sections: layout.Shape, columns_first: bool = False
) -> None:
    """The weight's first tensor has all queries, keys and values. Gives each key head its own."""
    described = weight.get_value()
    first, *others = described.parts
    parts = dataclasses.replace(first, sections=sections, columns_first=columns_first), *others
    weight.set_value(dataclasses.replace(described, parts=parts))
