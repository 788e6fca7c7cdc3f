"""What a Gated DeltaNet layer hands to the function that mixes its tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.ops.exact.arithmetic import settle
from jaxserve.ops.gate import gated
from jaxserve.ops.norm import Norm

LINE = 32  # float32s: the least that a GPU's copy engine takes


def gates_width(value_heads: int) -> int:
    return 2 * value_heads + -2 * value_heads % LINE


class DeltaInputs(NamedTuple):
    """The steps left to do travel with the arrays, so that one kernel can do them all.

    A key head has a query, a key and a `group` of values, which are its `channels`.
    """

    projected: jax.Array  # [tokens, key_heads, channels + group * value_dim]: then each value's z
    logits: jax.Array  # [tokens, key_heads, 2, group]: of each value's strength, and of its decay
    taps: jax.Array  # [key_heads, width, channels]: a convolution, whose last tap is a token's own
    log_rates: jax.Array  # [value_heads]: how fast each head forgets
    decay_bias: jax.Array  # [value_heads]
    norm: Norm  # of each head's result, which is then multiplied by silu(z)

    @property
    def lookback(self) -> int:
        """The earlier tokens that the convolution reads."""
        return self.taps.shape[1] - 1

    @property
    def key_heads(self) -> int:
        return len(self.taps)

    @property
    def channels(self) -> int:
        return self.taps.shape[2]

    @property
    def group(self) -> int:
        return self.logits.shape[3]

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def value_dim(self) -> int:
        return len(self.norm.scale)

    @property
    def key_dim(self) -> int:
        return (self.channels - self.group * self.value_dim) // 2

    def gates(self) -> jax.Array:
        """[tokens, gates_width] float32: each value head's strength, and the log of its decay."""
        logits = settle(self.logits).swapaxes(2, 3).reshape(-1, self.value_heads, 2)
        strengths = jax.nn.sigmoid(logits[:, :, 0])
        rates = settle(jnp.exp(settle(self.log_rates)))
        log_decays = -rates * settle(jax.nn.softplus(logits[:, :, 1] + settle(self.decay_bias)))
        pairs = settle(jnp.stack([strengths, log_decays], axis=2)).reshape(len(logits), -1)
        return jnp.pad(pairs, ((0, 0), (0, gates_width(self.value_heads) - pairs.shape[1])))

    def gated(self, normed: jax.Array) -> jax.Array:
        """From the heads' normed results to the layer's [tokens, value_heads * value_dim]."""
        z = self.projected[:, :, self.channels :].reshape(len(normed), -1)
        return gated(normed.reshape(z.shape), z, jax.nn.silu)
