"""The decoder on one whole sequence, with the simplest attention there is."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.weights import blueprint as weights
from jaxserve.models.weights.checkpoint import Checkpoint


def causal(q, k, v, cache):
    scores = jnp.einsum("thgd,shd->hgts", q, k, precision="highest") * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.tri(len(q), dtype=bool), scores, -jnp.inf)
    return jnp.einsum("hgts,shd->thgd", jax.nn.softmax(scores), v, precision="highest"), cache


def load(model, dtype="float32"):
    checkpoint = Checkpoint.open(model)
    blueprint = weights.build(checkpoint.config, dtype)
    return blueprint, weights.load(blueprint, checkpoint.tensors())


def forward(decoder, x, positions=None):
    config = decoder.config
    if positions is None:
        positions = np.tile(np.arange(len(x)), (config.position_axes, 1))
    x, _ = decoder.trunk(x, positions, [None] * config.num_layers, causal)
    return jax.nn.log_softmax(decoder.logits(decoder.finish(x)))


def logprobs(model, token_ids, dtype="float32"):
    blueprint, leaves = load(model, dtype)
    run = jax.jit(lambda decoder, tokens: forward(decoder, decoder.embed(tokens)))
    return np.asarray(run(blueprint.bind(leaves), np.array(token_ids)))
