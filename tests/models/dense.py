"""The decoder on one whole sequence, with the simplest attention there is."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.context import Context
from jaxserve.models.weights import blueprint as weights
from jaxserve.models.weights import reader
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.ops.delta.whole import WholeDelta


def causal(qkv, cache, window):
    q, k, v = qkv.split()
    scores = jnp.einsum("thgd,shd->hgts", q, k, precision="highest") * q.shape[-1] ** -0.5
    is_seen = np.tri(len(q)) > np.tri(len(q), k=-(window or len(q)))
    scores = jnp.where(is_seen, scores, -jnp.inf)
    return jnp.einsum("hgts,shd->thgd", jax.nn.softmax(scores), v, precision="highest"), cache


def load(model, dtype="float32"):
    checkpoint = Checkpoint.open(model)
    blueprint = weights.build(checkpoint.config, dtype)
    return blueprint, reader.load(blueprint, checkpoint.tensors())


def forward(decoder, tokens):
    config = decoder.config
    positions = np.tile(np.arange(len(tokens)), (config.position_axes, 1))
    context = Context(
        rotations=decoder.rotations(positions),
        attend=jax.tree_util.Partial(causal),
        recur=WholeDelta(len(tokens)),
    )
    x, *_ = decoder.trunk(decoder.embed(tokens, context), [None] * config.num_layers, context)
    return jax.nn.log_softmax(decoder.logits(decoder.finish(x, context), context))


def logprobs(model, token_ids, dtype="float32"):
    blueprint, leaves = load(model, dtype)
    return np.asarray(jax.jit(forward)(blueprint.bind(leaves), np.array(token_ids)))
