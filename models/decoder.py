"""One decoder for Llama, Mistral, Qwen2 and Qwen3, and for the text side of the vision models.

It works on a flat run of tokens and knows nothing of sequences or pages: the caller's `attend`
decides which token sees which, and what a cache is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.models.config import ModelConfig
from jaxserve.models.layers import XLA, GatedMLP, Kernels, Linear, RMSNorm, project
from jaxserve.models.sharding import join_shards, shard_start, stored_kv_heads, sum_shards
from jaxserve.models.vision import VisionTower
from jaxserve.models.weights.layout import fused, stored
from jaxserve.ops.rope import Rotation, rotate, rotation_at

Cache = Any
# (q [tokens, kv_heads, group, head_dim], k and v [tokens, kv_heads, head_dim], one layer's cache)
# to (an output like q, the new cache). Scores are to be scaled by head_dim ** -0.5.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Cache], tuple[jax.Array, Cache]]


class Attention(nnx.Module):
    def __init__(self, layer: str, config: ModelConfig, shards: int) -> None:
        name, width, head_dim = f"{layer}.self_attn", config.hidden_size, config.head_dim
        queries, keys = config.num_heads * head_dim, config.num_kv_heads * head_dim
        rows = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        weights = {f"{part}.weight": (count, width) for part, count in rows.items()}
        biases = {f"{part}.bias": (count,) for part, count in rows.items()}
        # Each KV head lies beside its own queries, so that a device can take whole heads.
        kv_heads = stored_kv_heads(config, shards)
        grouped = (kv_heads, (config.num_heads // kv_heads + 2) * head_dim)
        copies = kv_heads // config.num_kv_heads
        by_head = partial(fused, axis=1, shard_axis=0, repeats=(1, copies, copies))

        self.head_dim = head_dim
        self.norm = RMSNorm(f"{layer}.input_layernorm", width, config.norm_eps)
        self.qkv = by_head(weights, (*grouped, width))
        self.qkv_bias = by_head(biases, grouped) if config.qkv_bias else None
        self.q_norm, self.k_norm = (
            RMSNorm(f"{name}.{norm}", head_dim, config.norm_eps) if config.qk_norm else None
            for norm in ("q_norm", "k_norm")
        )
        self.output = Linear(f"{name}.o_proj", queries, width, config.output_bias, shard_axis=1)

    @jax.jit  # Every layer has the same structure, so this is traced and lowered once for all.
    def __call__(
        self, x: jax.Array, rotation: Rotation, cache: Cache, attend: Attend, kernels: Kernels = XLA
    ) -> tuple[jax.Array, Cache]:
        weight = self.qkv.get_value()
        if kernels.matvec:
            bias = None if self.qkv_bias is None else self.qkv_bias.get_value()
            qkv = kernels.matvec(x, weight, norm=self.norm.terms, addend=bias)
        else:
            qkv = project(self.norm(x), weight, self.qkv_bias)
        qkv = qkv.reshape(len(x), len(weight), -1, self.head_dim)
        q, k, v = qkv[:, :, :-2], qkv[:, :, -2], qkv[:, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed, cache = attend(rotate(q, rotation), rotate(k, rotation), v, cache)
        return self.output.add_to(x, mixed.reshape(len(x), -1), kernels), cache


class FeedForward(nnx.Module):
    def __init__(self, layer: str, config: ModelConfig) -> None:
        width = config.hidden_size
        self.norm = RMSNorm(f"{layer}.post_attention_layernorm", width, config.norm_eps)
        self.mlp = GatedMLP(f"{layer}.mlp", width, config.intermediate_size, config.mlp_bias)

    @jax.jit
    def __call__(self, x: jax.Array, kernels: Kernels = XLA) -> jax.Array:
        return self.mlp.add_to(x, self.norm, kernels)


class Layer(nnx.Module):
    def __init__(self, name: str, config: ModelConfig, shards: int) -> None:
        self.attention = Attention(name, config, shards)
        self.feed_forward = FeedForward(name, config)


class Decoder(nnx.Module):
    """Use as `logits(finish(trunk(embed(tokens), ...)[0]))`. `weights.build` makes one."""

    def __init__(self, config: ModelConfig, shards: int = 1) -> None:
        is_smolvlm = config.vision is not None and config.vision.family == "idefics3"
        name = "model.text_model" if is_smolvlm else "model"
        table = (config.vocab_size, config.hidden_size)
        vocab_axis = None if config.vocab_size % shards else 0
        self.config = config
        self.embedding = stored(f"{name}.embed_tokens.weight", table, vocab_axis)
        self.layers = nnx.List(
            [Layer(f"{name}.layers.{i}", config, shards) for i in range(config.num_layers)]
        )
        self.norm = RMSNorm(f"{name}.norm", config.hidden_size, config.norm_eps)
        self.head = None if config.tied_embeddings else stored("lm_head.weight", table, vocab_axis)
        self.vision = VisionTower(config.vision, config.hidden_size) if config.vision else None

    def embed(self, tokens: jax.Array) -> jax.Array:
        """[tokens] to [tokens, hidden]."""
        table = self.embedding.get_value()
        if len(table) == self.config.vocab_size:
            return jnp.take(table, tokens, axis=0, mode="clip")
        # One device has each token's row, and the others add zeros.
        rows = tokens - shard_start(len(table))
        own = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return sum_shards(own)

    def rotation(self, positions: jax.Array) -> Rotation:
        """For positions [position_axes, tokens]."""
        rope = self.config.rope
        return rotation_at(positions, np.array(rope.frequencies), rope.sections, rope.scale)

    def trunk(
        self,
        x: jax.Array,  # [tokens, hidden]
        positions: jax.Array,  # [position_axes, tokens]
        caches: Sequence[Cache],  # one for each layer
        attend: Attend,  # hashable, or a pytree such as `jax.tree_util.Partial`
        kernels: Kernels = XLA,
    ) -> tuple[jax.Array, list[Cache]]:
        """Everything up to the last attention: all that a token owes to the tokens after it."""
        if jax.tree_util.all_leaves([attend]):
            attend = jax.tree_util.Partial(attend)
        rotation, updated = self.rotation(positions), []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer.attention(x, rotation, cache, attend, kernels)
            updated.append(cache)
            if len(updated) < len(caches):
                x = layer.feed_forward(x, kernels)
        return x, updated

    def finish(self, x: jax.Array, kernels: Kernels = XLA) -> jax.Array:
        """The last MLP and norm, for those rows [rows, hidden] whose logits are wanted."""
        return self.norm(self.layers[-1].feed_forward(x, kernels))

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[rows, hidden] to float32 [rows, vocab]."""
        head = self.embedding if self.head is None else self.head
        logits = project(hidden, head.get_value(), dtype=jnp.float32)
        return logits if logits.shape[1] == self.config.vocab_size else join_shards(logits, axis=1)
