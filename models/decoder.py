"""One decoder for every family, built from its `ModelConfig`.

It works on a flat run of tokens and knows nothing of sequences or pages: the caller's `Context`
decides which token sees which, and which kernels run.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.models.context import Cache, Context
from jaxserve.models.experts import Experts
from jaxserve.models.linear import Linear
from jaxserve.models.mixers import Attention, DeltaNet
from jaxserve.models.mlp import GatedMLP
from jaxserve.models.norms import RMSNorm
from jaxserve.models.rope import RopeConfig
from jaxserve.models.spec import DeltaNetSpec, LayerSpec, ModelConfig, NormSpec
from jaxserve.models.towers.registry import build_tower
from jaxserve.ops.collectives import join_shards, shard_start, sum_shards
from jaxserve.ops.rope import Rotation, rotation_at


class Layer(nnx.Module):
    def __init__(self, name: str, spec: LayerSpec, width: int, shards: int) -> None:
        def norm(module: str, spec: NormSpec) -> RMSNorm:
            return RMSNorm(f"{name}.{module}", width, spec)

        self.mixer_norm = norm("input_layernorm", spec.mixer_norm)
        self.mixer: Attention | DeltaNet
        if isinstance(spec.mixer, DeltaNetSpec):
            self.mixer = DeltaNet(f"{name}.linear_attn", spec.mixer, width)
        else:
            self.mixer = Attention(f"{name}.self_attn", spec.mixer, width, shards)
        self.mlp: GatedMLP | Experts
        if spec.mlp.experts:
            assert spec.result_norm is None
            self.mlp = Experts(f"{name}.mlp", spec.mlp.experts, spec.mlp.intermediate_size, width)
        else:
            self.mlp = GatedMLP(f"{name}.mlp", spec.mlp, width)
        # "post_attention_layernorm" is the MLP's norm, unless the mixer's result has one.
        after = spec.result_norm
        mlp_norm = "pre_feedforward_layernorm" if after else "post_attention_layernorm"
        self.mlp_norm = norm(mlp_norm, spec.mlp_norm)
        self.mixer_result_norm = norm("post_attention_layernorm", after) if after else None
        self.mlp_result_norm = norm("post_feedforward_layernorm", after) if after else None

    @property
    def linears(self) -> tuple[Linear, ...]:
        """Those that take unmerged adapters."""
        return self.mixer.linears + self.mlp.linears

    def mix(self, x: jax.Array, cache: Cache, context: Context) -> tuple[jax.Array, Cache]:
        return self.mixer(x, self.mixer_norm, cache, context, self.mixer_result_norm)

    def feed_forward(
        self, x: jax.Array, context: Context, replayed: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """The new x and, if the layer has experts, those that it used [tokens, top_k]."""
        if isinstance(self.mlp, Experts):
            return self.mlp(x, self.mlp_norm, context, replayed)
        return self.mlp(x, self.mlp_norm, context, self.mlp_result_norm), None


class Decoder(nnx.Module):
    """Call `embed`, `trunk`, `finish` and `logits` in turn. `Blueprint.bind` makes one."""

    def __init__(self, config: ModelConfig, shards: int = 1) -> None:
        name = config.decoder_prefix
        width = config.hidden_size
        vocab_axis = None if config.vocab_size % shards else 0

        def table(name: str) -> Linear:
            return Linear.stored(name, width, config.vocab_size, bias=False, shard_axis=vocab_axis)

        self.config = config
        self.embedding = table(f"{name}.embed_tokens")  # a Linear, so that it can be the head too
        self.layers = nnx.List(
            [
                Layer(f"{name}.layers.{index}", spec, width, shards)
                for index, spec in enumerate(config.layers)
            ]
        )
        self.norm = RMSNorm(f"{name}.norm", width, config.final_norm)
        self.lm_head = None if config.tied_embeddings else table("lm_head")
        self.vision = build_tower(config.vision, width) if config.vision else None

    @property
    def head(self) -> Linear:
        return self.embedding if self.lm_head is None else self.lm_head

    def rotations(self, positions: jax.Array) -> dict[RopeConfig, Rotation]:
        """The `Context.rotations` of positions [position_axes, tokens]."""
        return {
            rope: rotation_at(
                positions, np.array(rope.frequencies), rope.sections, rope.scale, rope.interleaved
            )
            for rope in self.config.ropes
        }

    def embed(self, tokens: jax.Array, context: Context) -> jax.Array:
        """[tokens] to [tokens, hidden]."""
        table = self.embedding.weight.get_value()
        if len(table) == self.config.vocab_size:
            x = jnp.take(table, tokens, axis=0, mode="clip")
        else:
            # One device has each token's row, and the others add zeros.
            rows = tokens - shard_start(len(table))
            own = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            x = sum_shards(own)
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        if context.images is None:
            return x
        return jnp.where(context.images.is_image[:, None], context.images.rows, x)

    def trunk(
        self,
        x: jax.Array,  # [tokens, hidden]
        caches: Sequence[Cache],  # one for each layer
        context: Context,
    ) -> tuple[jax.Array, list[Cache], dict[int, jax.Array]]:
        """Runs the layers. Gives x, the new caches, and by layer the experts that were used."""
        updated = []
        routed = {}
        images = context.images
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            x, cache = layer.mix(x, cache, context)
            updated.append(cache)
            if layer is self._unfinished_layer:
                break
            x, experts = layer.feed_forward(x, context)
            if experts is not None:
                routed[index] = experts
            if images is not None and index < len(images.deepstack):
                x = jnp.where(images.is_image[:, None], x + images.deepstack[index], x)
        return x, updated, routed

    def finish(self, x: jax.Array, context: Context) -> jax.Array:
        """What `trunk` has left, for those rows [rows, hidden] whose logits are wanted."""
        if self._unfinished_layer is not None:
            x, _ = self._unfinished_layer.feed_forward(x, context)
        return context.backend.norm(x, self.norm.operands)

    @property
    def finishing_parts(self) -> tuple[nnx.Module | None, ...]:
        """All that `finish` and `logits` may read."""
        return self._unfinished_layer, self.norm, self.head

    @property
    def _unfinished_layer(self) -> Layer | None:
        """The last layer, whose MLP is left to `finish`, since only sampled rows need it.

        None if it has experts, since every token's routing may be reported.
        """
        last = self.layers[-1]
        return None if isinstance(last.mlp, Experts) else last

    def logits(self, hidden: jax.Array, context: Context) -> jax.Array:
        """[rows, hidden] to float32 [rows, vocab]."""
        logits = self.head(hidden, context, dtype=jnp.float32)
        if logits.shape[1] == self.config.vocab_size:
            return logits
        return join_shards(logits, axis=1)
